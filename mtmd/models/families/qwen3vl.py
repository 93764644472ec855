"""Qwen3-VL, and Qwen3.5 and Qwen4, which have the same tower without DeepStack."""

from typing import Any

from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.media.timeline import Timeline
from mtmd.models.families import qwen
from mtmd.models.families.common import LAYER_NORM_MERGER, read_position_table_side
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.models.vision.stems import TableStem
from mtmd.preprocess.stretch import plan_between
from mtmd.projectors.merger import DeepStackHead
from mtmd.types import Layout, Size, VideoFrames

_DEEPSTACK = "vision_config.deepstack_visual_indexes"

_TENSORS = qwen.TENSORS | {
    "tower.stem.conv.bias": TensorMapping("visual.patch_embed.proj.bias", "v.patch_embd.bias"),
    "tower.stem.positions": TensorMapping(
        "visual.pos_embed.weight", "v.position_embd.weight", flat=("safetensors", "gguf")
    ),
    "tower.blocks.{}.mlp.up": TensorMapping("visual.blocks.{}.mlp.linear_fc1", "v.blk.{}.ffn_up"),
    "tower.blocks.{}.mlp.down": TensorMapping("visual.blocks.{}.mlp.linear_fc2", "v.blk.{}.ffn_down"),
    "projector.norm": TensorMapping("visual.merger.norm", "v.post_ln"),
    "projector.up": TensorMapping("visual.merger.linear_fc1", "mm.0"),
    "projector.down": TensorMapping("visual.merger.linear_fc2", "mm.2"),
}


def build_weight_map(config: Config) -> WeightMap:
    tensors = dict(_TENSORS)
    for index, block in enumerate(config.head.tapped_blocks):
        hf_name, gguf_name = f"visual.deepstack_merger_list.{index}", f"v.deepstack.{block}"
        for part, hf_part in (("norm", "norm"), ("up", "linear_fc1"), ("down", "linear_fc2")):
            names = f"{hf_name}.{hf_part}", f"{gguf_name}.{hf_part.removeprefix('linear_')}"
            tensors[f"projector.deepstack.{index}.{part}"] = TensorMapping(*names)
    return WeightMap(tensors)


def read_deepstack_blocks(settings: Settings) -> Any:
    has_deepstack = str(settings.get("model_type", default="")).startswith("qwen3_vl")
    return settings.get(_DEEPSTACK, default=(8, 16, 24) if has_deepstack else ())


class FramePairSampler(qwen.VideoSampler):
    """Samples frame pairs. The pixel limits apply to all frames together."""

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        return timeline.spread(timeline.count_at(fps, qwen.MIN_FRAMES, max_frames), nearest=True)

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        min_pixels, max_pixels = self.video_min_pixels / frames, self.video_max_pixels / frames
        return plan_between(config, source, min_pixels, max_pixels, min_tokens)


def build_prompt(layout: Layout) -> list[str | int]:
    image = qwen.build_image_prompt(layout.main.frame_tokens)
    if not isinstance(video := layout.main, VideoFrames):
        return image
    midpoints = ((seconds[0] + seconds[-1]) / 2 for seconds in video.steps)
    return [part for midpoint in midpoints for part in (f"<{midpoint:.1f} seconds>", *image)]


SETTINGS = SettingsTable(
    qwen.SETTINGS,
    LAYER_NORM_MERGER,
    defaults={"depth": 27, "width": 1152, "heads": 16, "patch_size": 16},
    supported={"vision_config.hidden_act": "gelu_pytorch_tanh"},
    tensors=WeightMap(_TENSORS),
    min_pixels=Setting(gguf_default=65536),
    max_pixels=Setting(gguf_default=16777216),
    video=FramePairSampler,
    video_min_pixels=Setting(default=qwen.make_video_default(128 * 32 * 32, without_file=4096)),
    video_max_pixels=Setting(default=qwen.make_video_default(768 * 32 * 32, without_file=25165824)),
    norm="layer",
    activation="gelu_tanh",
    patch_bias=True,
    positions=Setting("vision_config.num_position_embeddings", write=lambda s: s["position_table"] ** 2),
    stem=TableStem,
    position_table=read_position_table_side,
    table_resize="bilinear_corner_to_corner",
    head=DeepStackHead,
    out_width=Setting(
        default=lambda s: 2048 if s.settings.get("model_type", default="") in ("qwen4", "qwen4_moe") else 3584
    ),
    is_deepstack=Setting(
        gguf="clip.vision.is_deepstack_layers",
        default=(),
        write=lambda s: tuple(block in s["inner_blocks"] for block in range(len(s["modes"]))),
    ),
    inner_blocks=Setting(
        saved_as=_DEEPSTACK,
        default=lambda s: read_deepstack_blocks(s.settings),
        gguf_default=lambda s: tuple(
            block for block, tapped in enumerate(s.get_list("is_deepstack")) if tapped
        ),
    ),
)

FAMILY = qwen.build_family(
    name="qwen3vl",
    model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    projector_type="qwen3vl_merger",
    settings=SETTINGS,
    weights=build_weight_map,
    prompt=build_prompt,
    mrope=3,
)

"""GLM-4.1V and GLM-4.5V. GLM-OCR's tower differs in a few options, which are inferred from its tensors."""

from collections.abc import Callable

import numpy as np

from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.media.timeline import Timeline
from mtmd.models.families import qwen, qwen3vl
from mtmd.models.families.common import has_qkv_bias, read_position_table_side
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsTable
from mtmd.models.vision.stems import PatchStem, TableStem
from mtmd.preprocess.stretch import StretchText
from mtmd.projectors.gated import GatedHead
from mtmd.types import Layout, VideoFrames

_START, _PAD, _END = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>"
WEIGHTS = WeightMap(
    qwen.TENSORS
    | {
        "tower.stem.conv.bias": TensorMapping("visual.patch_embed.proj.bias", "v.patch_embd.bias"),
        "tower.stem.patch_norm": TensorMapping("visual.post_conv_layernorm", "v.norm_embd"),
        "tower.stem.positions": TensorMapping(
            "visual.embeddings.position_embedding.weight",
            "v.position_embd.weight",
            flat=("safetensors", "gguf"),
        ),
        "tower.blocks.{}.attn.q_norm": TensorMapping("visual.blocks.{}.attn.q_norm", "v.blk.{}.attn_q_norm"),
        "tower.blocks.{}.attn.k_norm": TensorMapping("visual.blocks.{}.attn.k_norm", "v.blk.{}.attn_k_norm"),
        "tower.norm": TensorMapping("visual.post_layernorm", "v.post_ln"),
        "projector.conv": TensorMapping("visual.downsample", "mm.patch_merger"),
        "projector.proj": TensorMapping("visual.merger.proj", "mm.model.fc"),
        "projector.norm": TensorMapping("visual.merger.post_projection_norm", "mm.post_norm"),
        "projector.gate": TensorMapping("visual.merger.gate_proj", "mm.gate"),
        "projector.up": TensorMapping("visual.merger.up_proj", "mm.up"),
        "projector.down": TensorMapping("visual.merger.down_proj", "mm.down"),
    }
)


class _TruncatingResize(StretchText):
    def whole_pixels(self, side: float) -> int:
        return int(side)


class FramePairSampler(qwen3vl.FramePairSampler):
    """Samples two frames per second for up to five minutes, and a longer video uniformly."""

    most_frames = 600

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        count = max(1, int(timeline.duration * fps + 1e-6))
        if count > max_frames:
            return timeline.first_from(np.linspace(0, timeline.duration, max_frames))
        return timeline.first_from(np.arange(count) / fps)


def build_prompt(
    layout: Layout, format_time: Callable[[float], str] = lambda t: str(int(t))
) -> list[str | int]:
    image: list[str | int] = [_START, layout.main.frame_tokens, _END]
    if not isinstance(video := layout.main, VideoFrames):
        return image
    steps = [part for first, *_ in video.steps for part in (*image, format_time(first))]
    return ["<|begin_of_video|>", *steps, "<|end_of_video|>"]


def is_ocr(checkpoint: Checkpoint) -> bool:
    return WEIGHTS.get_stored_names("tower.blocks.0.attn.q_norm.weight", checkpoint)[0] in checkpoint.names


SETTINGS = SettingsTable(
    qwen.SETTINGS,
    defaults={"depth": 24, "patch_size": 14, "video_min_pixels": 12544, "video_max_pixels": 47040000},
    supported={"vision_config.hidden_act": "silu"},
    tensors=WEIGHTS,
    sizing=_TruncatingResize,
    # The pixel limits in JSON apply to a pair of frames.
    pair_min_pixels=Count(
        "preprocessor.size.shortest_edge", default=12544, write=lambda s: 2 * s["min_pixels"]
    ),
    pair_max_pixels=Count(
        "preprocessor.size.longest_edge",
        default=28 * 28 * 15000,
        gguf_default=9633792,
        write=lambda s: 2 * s["max_pixels"],
    ),
    min_pixels=Setting(json=(), default=lambda s: max(1, s["pair_min_pixels"] // 2)),
    max_pixels=Setting(json=(), default=lambda s: max(1, s["pair_max_pixels"] // 2)),
    video=FramePairSampler,
    qk_norm=lambda s: is_ocr(s.checkpoint),
    model_type=Setting("model_type", write=lambda s: "glm_ocr" if s["qk_norm"] else None),
    width=Setting(default=lambda s: 1024 if s["qk_norm"] else 1536),
    heads=Setting(default=lambda s: 16 if s["qk_norm"] else 12),
    ffn_width=Setting(json=()),
    intermediate_size=Setting(
        "vision_config.intermediate_size", write=lambda s: s["ffn_width" if s["qk_norm"] else "gated_width"]
    ),
    norm="rms",
    eps=Setting("vision_config.rms_norm_eps", default=1e-5),
    activation="swiglu",
    stem=lambda s: s.build_part(PatchStem if s["qk_norm"] else TableStem),
    patch_bias=True,
    patch_norm=True,
    position_table=Setting(
        "vision_config.image_size",
        read=read_position_table_side,
        write=lambda s: s["position_table"] and s["position_table"] * s["patch_size"],
    ),
    table_resize="bicubic",
    final_norm=True,
    qkv_bias=Setting("vision_config.attention_bias", read=has_qkv_bias),
    proj_bias=lambda s: s.has_tensor("tower.blocks.0.attn.proj.bias"),
    mlp_bias=lambda s: s.has_tensor("tower.blocks.0.mlp.up.bias"),
    head=GatedHead,
    out_width=Setting(default=lambda s: 1536 if s["qk_norm"] else 4096),
    gated_width=lambda s: s.count_rows("projector.up.weight"),
)

FAMILY = VlmFamily(
    name="glm4v",
    model_types=("glm4v", "glm4v_moe"),
    projector_type="glm4v",
    settings=SETTINGS,
    prefixes=("visual.",),
    placeholder=_START + _PAD + _END,
    pad=_PAD,
    has_grid=True,
    prompt=build_prompt,
    mrope=3,
)

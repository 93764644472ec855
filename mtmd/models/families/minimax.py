"""MiniMax-M3-VL: CLIP's blocks at any size, with RoPE over time, rows and columns, and two MLPs."""

from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.layers.vision_rope import Rope3d
from mtmd.media.timeline import Timeline
from mtmd.models.families import clip, qwen
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.preprocess.stretch import plan_between
from mtmd.projectors.mlp import TwoMlpsHead
from mtmd.types import Layout, Size, VideoFrames

_ROOT = "vision_tower.vision_model"
_VIDEO_MIN, _VIDEO_MAX = "video_preprocessor.min_pixels", "video_preprocessor.max_pixels"
_MAX_VIDEO_TOKENS = 57600  # the video processor's total_pixels
_TENSORS = clip.map_block_tensors(_ROOT) | {
    "tower.stem.conv.weight": replace(
        qwen.TENSORS["tower.stem.conv.weight"], safetensors=f"{_ROOT}.embeddings.patch_embedding.weight"
    ),
    "tower.stem.norm": TensorMapping(f"{_ROOT}.pre_layrnorm", "v.pre_ln"),
    "projector.patches.up": TensorMapping("multi_modal_projector.linear_1", "mm.1"),
    "projector.patches.down": TensorMapping("multi_modal_projector.linear_2", "mm.2"),
    "projector.units.up": TensorMapping("patch_merge_mlp.linear_1", "mm.merger.fc1"),
    "projector.units.down": TensorMapping("patch_merge_mlp.linear_2", "mm.merger.fc2"),
}


def _build_qkv_order(config: Config, layout: str) -> Tensor:
    """Return the stored index of each QKV row, for heads with RoPE pairs in `layout`, then unrotated rows."""
    frequency_count = config.tower.head_size // 6
    rotary_dims, static_dims = torch.arange(config.tower.head_size).tensor_split([6 * frequency_count])
    halves = rearrange(rotary_dims, f"({layout}) -> half (side frequency)", half=2, side=3)
    head = torch.cat([halves, static_dims.view(2, len(static_dims) // 2)], dim=1).flatten()
    rotated, values = torch.arange(config.tower.qkv_width).tensor_split([-config.tower.width])
    return torch.cat([rotated.view(-1, config.tower.head_size)[:, head].flatten(), values])


def build_weight_map(config: Config) -> WeightMap:
    qkv = replace(
        _TENSORS["tower.blocks.{}.attn.qkv"],
        row_order={
            "safetensors": _build_qkv_order(config, "half side frequency"),
            "gguf": _build_qkv_order(config, "side half frequency"),
        },
    )
    return WeightMap(_TENSORS | {"tower.blocks.{}.attn.qkv": qkv})


class FramePairSampler(qwen.VideoSampler):
    """Samples frame pairs. The pixel limits are per frame, and the whole video has a token limit."""

    fps = 1.0

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        return timeline.starts(timeline.count_at(fps, qwen.MIN_FRAMES, max_frames))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        frame_budget = _MAX_VIDEO_TOKENS * config.unit**2 * config.preprocessing.frames_per_patch // frames
        max_pixels = max(self.video_min_pixels, min(self.video_max_pixels, frame_budget))
        return plan_between(config, source, self.video_min_pixels, max_pixels, min_tokens)


def build_prompt(layout: Layout) -> list[str | int]:
    step: list[str | int] = ["]<]start of image[>[", layout.main.frame_tokens, "]<]end of image[>["]
    if not isinstance(video := layout.main, VideoFrames):
        return step
    return [part for timestamp, *_ in video.steps for part in (f"]<]{timestamp:.1f} seconds[>[", *step)]


def _compression_setting(name: str) -> Setting:
    key = f"vision_config.{name}"
    return Setting((f"vision_config.img_token_compression_config.{name}", key), saved_as=key)


def _setting_with_qwen_key(key: str, qwen_key: str) -> Setting:
    return Setting(key, saved_as=(key, f"vision_config.{qwen_key}"))


_SEGMENT_KEYS = "video_preprocessor.vision_segment_max_frames", "vision_config.vision_segment_max_frames"
SETTINGS = SettingsTable(
    qwen.SETTINGS,
    defaults={"depth": 32, "width": 1280, "heads": 16, "patch_size": 14, "max_pixels": 672**2},
    supported={"vision_config.hidden_act": "gelu", "vision_config.rope_theta": 10000.0},
    tensors=WeightMap(_TENSORS),
    merge_size=_compression_setting("spatial_merge_size"),
    frames_per_patch=_compression_setting("temporal_patch_size"),
    video=FramePairSampler,
    video_min_pixels=Setting(_VIDEO_MIN, default=56**2, saved_as=_VIDEO_MIN),
    video_max_pixels=Setting(_VIDEO_MAX, default=768 * 28**2, saved_as=_VIDEO_MAX),
    steps_together=Setting(_SEGMENT_KEYS, "mtmd.steps_together", 4, saved_as=_SEGMENT_KEYS[1]),
    depth=_setting_with_qwen_key("vision_config.num_hidden_layers", "depth"),
    heads=_setting_with_qwen_key("vision_config.num_attention_heads", "num_heads"),
    kv_heads=lambda s: s["heads"],
    norm="layer",
    eps=Setting("vision_config.layer_norm_eps", default=1e-5),
    activation="gelu",
    rope=Rope3d,
    pre_norm=True,
    head=TwoMlpsHead,
    out_width=Setting(
        saved_as=("text_config.hidden_size", "vision_config.out_hidden_size"),
        read=lambda s: s.count_rows("projector.units.down.weight"),
    ),
    projector_width=Setting(
        "projector_hidden_size", read=lambda s: s.count_rows("projector.units.up.weight")
    ),
)

FAMILY = VlmFamily(
    name="minimax",
    model_types=("minimax_m3_vl",),
    projector_type="minimax_m3",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("vision_tower.", "multi_modal_projector.", "patch_merge_mlp."),
    placeholder="]<]image[>[",
    pad="]<]image[>[",
    has_grid=True,
    prompt=build_prompt,
)

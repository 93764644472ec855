"""Qwen2.5-VL, whose tower is also that of Xiaomi's MiMo-VL-7B."""

from dataclasses import dataclass

from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import Config, Mode
from mtmd.media.timeline import Timeline
from mtmd.models.families import qwen
from mtmd.models.families.common import MERGE_SIZE
from mtmd.models.families.settings_table import Count, Setting, SettingsReader, SettingsTable
from mtmd.preprocess.stretch import plan_between
from mtmd.projectors.merger import MergerHead
from mtmd.types import Layout, Size

_MAX_VIDEO_TOKENS = 115_200  # 90% of the context length

WEIGHTS = WeightMap(
    qwen.TENSORS | {"tower.blocks.{}.attn.qkv": TensorMapping("visual.blocks.{}.attn.qkv", SPLIT_QKV)}
)


class UntimedFramePairSampler(qwen.VideoSampler):
    """Samples frame pairs, which get consecutive M-RoPE positions."""

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        count = timeline.count_at(fps, qwen.MIN_FRAMES, max_frames)
        return timeline.starts(max(1, count - count % 2))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        frame_budget = _MAX_VIDEO_TOKENS * config.unit**2 * config.preprocessing.frames_per_patch // frames
        max_pixels = max(min(self.video_max_pixels, frame_budget), int(self.video_min_pixels * 1.05))
        return plan_between(config, source, self.video_min_pixels, max_pixels, min_tokens)


@dataclass(frozen=True, kw_only=True)
class FramePairSampler(UntimedFramePairSampler):
    """Samples frame pairs, whose M-RoPE positions are proportional to their timestamps."""

    positions_per_second: float

    def time_step(self, seconds: float) -> float:
        return self.positions_per_second * seconds


def _read_modes(s: SettingsReader) -> tuple[int, ...]:
    full_blocks = s.get_list("full_blocks")
    return tuple((Mode.FULL if i in full_blocks else Mode.SQUARE_WINDOW).value for i in range(s["depth"]))


# The settings shared with Qwen2-VL.
BASE_SETTINGS = SettingsTable(
    qwen.SETTINGS,
    defaults={"depth": 32, "heads": 16, "patch_size": 14, "out_width": 3584},
    # llama.cpp ignores this key, so it is not written, and any size but 2 fails the export.
    merge_size=Setting(gguf=(), gguf_default=lambda s: s.settings.get(MERGE_SIZE, default=2)),
    max_pixels=Setting(gguf_default=12845056),
    video_min_pixels=Setting(default=qwen.make_video_default(128 * 28 * 28, lambda s: s["min_pixels"])),
    video_max_pixels=Setting(default=qwen.make_video_default(768 * 28 * 28, lambda s: s["max_pixels"])),
    head=MergerHead,
)
SETTINGS = SettingsTable(
    BASE_SETTINGS,
    defaults={"width": 3584},
    supported={"vision_config.hidden_act": "silu"},
    tensors=WEIGHTS,
    video=FramePairSampler,
    positions_per_second=Setting(
        "vision_config.tokens_per_second", "mtmd.positions_per_second", 4, gguf_default=2.0
    ),
    modes=_read_modes,
    period=Count(
        gguf="clip.vision.n_wa_pattern", write=lambda s: [*s["modes"], Mode.FULL].index(Mode.FULL) + 1
    ),
    full_blocks=Setting(
        "vision_config.fullatt_block_indexes",
        default=(7, 15, 23, 31),
        gguf_default=lambda s: tuple(range(s["period"] - 1, s["depth"], s["period"])),
        write=lambda s: [block for block, mode in enumerate(s["modes"]) if mode == Mode.FULL],
    ),
    # Like the merge size, it is not written to GGUF.
    square_window=Setting(
        "vision_config.window_size",
        default=112,
        gguf_default=lambda s: s.settings.get("clip.vision.window_size", default=112),
    ),
    norm="rms",
    activation="swiglu",
    merger_norm="rms",
    merger_norm_bias=False,
    merger_bias=True,
)

FAMILY = qwen.build_family(
    name="qwen25vl",
    model_types=("qwen2_5_vl",),
    projector_type="qwen2.5vl_merger",
    settings=SETTINGS,
    prompt=lambda layout: qwen.build_image_prompt(layout.tokens),
    mrope=3,
)

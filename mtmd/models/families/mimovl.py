"""MiMoVL, the tower of Xiaomi's MiMo-V2.5 and V2.6."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config, FrameSampler, TowerConfig
from mtmd.errors import CheckpointError
from mtmd.media.timeline import Timeline
from mtmd.models.families import mimo_audio, qwen
from mtmd.models.families.family import format_timestamp
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.stretch import plan_between
from mtmd.projectors.merger import MergerHead
from mtmd.types import Layout, Size, VideoFrames

_MIN_FRAMES = 8
_MAX_VIDEO_PIXELS = 2**28

WEIGHTS = WeightMap(
    qwen.TENSORS
    | {"tower.blocks.{}.attn.sinks": TensorMapping("visual.blocks.{}.attn.sinks", "v.blk.{}.attn_sinks")}
)


@dataclass(frozen=True, kw_only=True)
class FramePairSampler(FrameSampler):
    """Samples frame pairs, within the per-image pixel limits and a limit for the whole video."""

    fps = 1.0
    most_frames = 3600
    min_pixels: int
    max_pixels: int

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        return timeline.spread(timeline.count_at(fps, _MIN_FRAMES, max_frames))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        max_pixels = max(self.min_pixels, min(2 * _MAX_VIDEO_PIXELS // frames, self.max_pixels))
        return plan_between(config, source, self.min_pixels, max_pixels, min_tokens)


def build_prompt(layout: Layout) -> Sequence[str | int | range]:
    image = qwen.build_image_prompt(layout.main.frame_tokens)
    if not isinstance(video := layout.main, VideoFrames):
        return image
    # Each pair is followed by the audio up to the next pair. The last gets the remainder.
    starts = [video.tokens + int(mimo_audio.TOKENS_PER_SECOND * step[0]) for step in video.steps[1:]]
    boundaries = [video.tokens, *(min(start, layout.tokens) for start in starts), layout.tokens]
    parts: list[str | int | range] = ["<|mimo_video_start|>"]
    for (timestamp, *_), (start, end) in zip(video.steps, pairwise(boundaries), strict=True):
        parts += format_timestamp(timestamp), *image
        parts += (mimo_audio.START, range(start, end), mimo_audio.END) if start < end else ()
    return [*parts, "<|mimo_video_end|>"]


def _read_head_size(s: SettingsReader) -> int:
    """Infer the head size from the QKV tensor: no setting declares it, and it is not width / heads."""
    rows, heads, kv_heads = s.count_rows("tower.blocks.0.attn.qkv.weight"), s["heads"], s["kv_heads"]
    if rows % (heads + 2 * kv_heads):
        head_counts = f"{heads} query and {kv_heads} key/value heads"
        raise CheckpointError(f"the {rows} rows of a QKV tensor do not divide among {head_counts}")
    return int(rows // (heads + 2 * kv_heads))


def _read_tower(s: SettingsReader) -> TowerConfig:
    tower = s.build_part(TowerConfig)
    if len(tower.modes) != s["depth"]:
        raise CheckpointError(f"there are {s['depth']} blocks but {len(tower.modes)} attention modes")
    return tower


SETTINGS = SettingsTable(
    qwen.SETTINGS,
    supported={"vision_config.hidden_act": "silu"},
    tensors=WEIGHTS,
    min_pixels=Setting(gguf_default=REQUIRED),
    max_pixels=Setting(gguf_default=REQUIRED),
    video=FramePairSampler,
    tower=_read_tower,
    modes=Setting(
        "vision_config.vit_window_attn_types",
        "clip.vision.wa_pattern_mode",
        read=lambda s: s.get_stored("modes"),
    ),
    # `vision_config.window_size` is unused.
    window=Setting("vision_config.visual_token_window_size", "clip.vision.window_size"),
    sinks=Setting("vision_config.use_sink", default=True),
    ffn_width=lambda s: s.get_stored("ffn_width"),
    kv_heads=Setting(saved_as="vision_config.num_key_value_heads"),
    head_size=_read_head_size,
    norm="rms",
    eps=Setting("vision_config.rms_norm_eps"),
    activation="swiglu",
    head=MergerHead,
    merger_norm="layer",
    merger_bias=lambda s: s.has_tensor("projector.up.bias"),
    merger_norm_bias=lambda s: s["merger_bias"],
)

FAMILY = qwen.build_family(
    name="mimovl",
    model_types=("mimo_v2",),
    projector_type="mimovl",
    settings=SETTINGS,
    prompt=build_prompt,
    audio_encoder=mimo_audio.ENCODER_SPEC,
)

"""MiniCPM-V 4.6: a SigLIP tower over slices, which merges 2 x 2 patches after its seventh block."""

import math
from typing import cast

import numpy as np

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config, FrameSampler
from mtmd.errors import CheckpointError
from mtmd.media.timeline import Timeline
from mtmd.models.families import qwen, siglip
from mtmd.models.families.common import IMAGE_SIZE, LAYER_NORM_MERGER, SCALE_FACTOR, read_position_table_side
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.slices import Slices
from mtmd.projectors.merger import UnitMergerHead
from mtmd.types import Layout, Size, TileGrid

_MERGE_SIZES = {"16x": 4, "4x": 2}  # 4x omits the merger inside the tower
_INNER, _OUTER = "model.vision_tower.vit_merger", "model.merger.mlp.0"
_TENSORS = siglip.map_tower_tensors("model.vision_tower") | {
    "tower.merger.norm1": TensorMapping(f"{_INNER}.layer_norm1", "v.vit_merger.ln1"),
    "tower.merger.qkv": TensorMapping(
        tuple(f"{_INNER}.self_attn.{part}_proj" for part in "qkv"),
        tuple(f"v.vit_merger.attn_{part}" for part in "qkv"),
    ),
    "tower.merger.proj": TensorMapping(f"{_INNER}.self_attn.out_proj", "v.vit_merger.attn_out"),
    "tower.merger.norm2": TensorMapping(f"{_INNER}.pre_norm", "v.vit_merger.ds_ln"),
    "tower.merger.up": TensorMapping(f"{_INNER}.linear_1", "v.vit_merger.ds_ffn_up"),
    "tower.merger.down": TensorMapping(f"{_INNER}.linear_2", "v.vit_merger.ds_ffn_down"),
    "projector.norm": TensorMapping(f"{_OUTER}.pre_norm", "mm.input_norm"),
    "projector.up": TensorMapping(f"{_OUTER}.linear_1", "mm.up"),
    "projector.down": TensorMapping(f"{_OUTER}.linear_2", "mm.down"),
}


class VideoSampler(FrameSampler):
    """One frame per second, without slices. A longer video is sampled uniformly on a 0.1 s grid."""

    fps = 1.0
    most_frames = 128

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        if timeline.duration * fps > max_frames:
            seconds = np.linspace(0, max(0, int(timeline.duration / 0.1) - 1), max_frames, dtype=int) / 10
        else:
            seconds = np.arange(max(1, math.ceil(timeline.duration * fps - 1e-6))) / fps
        return sorted(set(timeline.shown_at(seconds).tolist()))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        return cast(Slices, config.preprocessing.sizing).sliced(config, source, 1, 1)


def build_prompt(layout: Layout) -> list[str | int]:
    parts: list[str | int] = []
    for segment in layout.segments:
        if isinstance(segment, TileGrid):
            rows, cols = segment.tiles
            for row in range(rows):
                parts += ["\n" * bool(row), *("<slice>", segment.frame_tokens, "</slice>") * cols]
        else:
            parts += ["<image>", segment.frame_tokens, "</image>"] * segment.grid.frames
    return parts


def _read_merge_size(s: SettingsReader) -> int:
    if (mode := str(s["downsample_mode"])) not in _MERGE_SIZES:
        raise CheckpointError(f"downsample_mode is {mode!r:.40}; expected 16x or 4x")
    return _MERGE_SIZES[mode]


def _unwrap_single(blocks: object) -> object:
    return blocks[0] if isinstance(blocks, tuple) and len(blocks) == 1 else blocks


_MODE = "preprocessor.downsample_mode", "downsample_mode"
SETTINGS = SettingsTable(
    siglip.TOWER,
    LAYER_NORM_MERGER,
    supported={
        "merger_times": 1,
        "drop_vision_last_layer": False,
        "preprocessor.use_image_id": True,
        "merge_kernel_size": (2, 2),
        "vision_config.window_kernel_size": (2, 2),
    },
    tensors=WeightMap(_TENSORS),
    downsample_mode=Setting(
        _MODE, default="16x", saved_as=_MODE, write=lambda s: "16x" if "merge_after" in s else "4x"
    ),
    merge_size=Setting(gguf=SCALE_FACTOR, default=_read_merge_size),
    sizing=Slices,
    image_size=Setting(gguf=()),
    slice_size=Setting("preprocessor.scale_resolution", IMAGE_SIZE, 448, gguf_default=REQUIRED),
    slice_mode=Setting("preprocessor.slice_mode", default=True),
    max_slices=Setting(
        "preprocessor.max_slice_nums",
        "clip.vision.max_slice_nums",
        default=9,
        only_if="slice_mode",
        otherwise=1,
    ),
    video=VideoSampler,
    position_table=read_position_table_side,
    table_resize="nearest",
    merging_blocks=Setting(
        gguf="clip.vision.wa_layer_indexes", default=(6,), write=lambda s: (s.get("merge_after", 0),)
    ),
    merge_after=Setting(
        "insert_layer_id",
        default=lambda s: _unwrap_single(s["merging_blocks"]),
        read=lambda s: None if s["merge_size"] == _MERGE_SIZES["4x"] else s.get_stored("merge_after"),
        write=lambda s: s.get("merge_after", 0),
    ),
    head=UnitMergerHead,
    out_width=lambda s: s.count_rows("projector.down.weight"),
    merger_eps=1e-6,
)

FAMILY = VlmFamily(
    name="minicpm",
    model_types=("minicpmv4_6",),
    projector_type="minicpmv4_6",
    settings=SETTINGS,
    weights=lambda config: WeightMap(_TENSORS, ignored=("vit_merger",) * (config.tower.merge_after is None)),
    prefixes=("vision_tower.", "merger."),
    placeholder=qwen.PAD,
    pad=qwen.PAD,
    label="<image_id>{}</image_id>",
    prompt=build_prompt,
    video_as_images=True,
)

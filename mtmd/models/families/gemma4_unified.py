"""Gemma 4 12B, which has no blocks: a linear layer between norms turns 48 x 48 pixels into a token."""

from dataclasses import replace

import torch
from einops import rearrange

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.models.families import gemma4
from mtmd.models.families.common import SCALE_FACTOR
from mtmd.models.families.settings_table import Count, Setting, SettingsTable
from mtmd.models.vision.stems import NormedStem
from mtmd.projectors.averaging import AveragingHead

_STEM = "model.vision_embedder"
_TENSORS = {
    "tower.stem.norm": TensorMapping(f"{_STEM}.patch_ln2", "v.patch_norm.2"),
    "tower.stem.dense": TensorMapping(f"{_STEM}.patch_dense", "v.patch_embd"),
    "tower.stem.axis_positions": TensorMapping(
        f"{_STEM}.pos_embedding", "v.position_embd.weight", einops_pattern="xy n d -> n xy d"
    ),
    "tower.stem.position_norm": TensorMapping(f"{_STEM}.pos_norm", "v.patch_norm.3"),
    "projector.down": TensorMapping("model.embed_vision.embedding_projection", "mm.input_projection"),
}


def build_weight_map(config: Config) -> WeightMap:
    """Safetensors stores a patch pixel-major, and the tower expects it channel-major."""
    order = rearrange(torch.arange(3 * config.preprocessing.patch_size**2), "(pixel c) -> (c pixel)", c=3)
    norm = TensorMapping(f"{_STEM}.patch_ln1", "v.patch_norm.1", row_order={"safetensors": order})
    dense = TensorMapping(
        f"{_STEM}.patch_dense.weight", "v.patch_embd.weight", axis=1, row_order=norm.row_order
    )
    return WeightMap(_TENSORS | {"tower.stem.pixel_norm": norm, "tower.stem.dense.weight": dense})


_NO_BLOCKS = SettingsTable(modes=(), ffn_width=1, heads=1, kv_heads=1, head_size=1)
SETTINGS = SettingsTable(
    gemma4.PIXELS,
    _NO_BLOCKS,
    tensors=WeightMap(_TENSORS),
    base_patch=Count(
        "vision_config.patch_size", "clip.vision.patch_size", 16, write=lambda s: s["patch_size"]
    ),
    pooling=Count("vision_config.pooling_kernel_size", SCALE_FACTOR, 3, write=1),
    patch_size=lambda s: s["base_patch"] * s["pooling"],
    merge_size=1,
    stem=NormedStem,
    axis_tables=Setting(
        "vision_config.mm_posemb_size",
        read=lambda s: max(s.get_shape("tower.stem.axis_positions")[:2], default=0),
    ),
    width=Setting("vision_config.mm_embed_dim", read=lambda s: s.count_rows("tower.stem.norm.weight")),
    norm="rms",
    eps=Setting("vision_config.rms_norm_eps", default=1e-6),
    activation="gelu",
    head=AveragingHead,
    out_width=lambda s: s.count_rows("projector.down.weight"),
    norm_weights=False,
)

FAMILY = replace(
    gemma4.FAMILY,
    name="gemma4_unified",
    model_types=("gemma4_unified",),
    projector_type="gemma4uv",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("vision_embedder.", "embed_vision."),
)

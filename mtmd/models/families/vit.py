"""The original ViT. The embedding is the class token, and any classifier is ignored."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import dinov2, siglip
from mtmd.models.families.common import HALF_STATISTICS
from mtmd.models.families.family import RetrievalFamily
from mtmd.models.families.settings_table import Setting, SettingsTable

_LAYER = dinov2.LAYER
_WEIGHTS = WeightMap(
    dinov2.TENSORS
    | {
        "tower.blocks.{}.norm1": TensorMapping(f"{_LAYER}.layernorm_before"),
        "tower.blocks.{}.norm2": TensorMapping(f"{_LAYER}.layernorm_after"),
        "tower.blocks.{}.mlp.up": TensorMapping(f"{_LAYER}.intermediate.dense"),
        "tower.blocks.{}.mlp.down": TensorMapping(f"{_LAYER}.output.dense"),
    },
    ignored=("mask_token", "pooler."),
    aliases=(("", "vit."),),
)

SETTINGS = SettingsTable(
    dinov2.SETTINGS,
    defaults={"patch_size": 16, "eps": 1e-12, "resample": "bilinear_antialiased", **HALF_STATISTICS},
    supported={"preprocessor.do_resize": True},
    tensors=_WEIGHTS,
    sizing=siglip.read_square,
    is_gated=Setting(read=False),
    layer_scale=False,
)

FAMILY = RetrievalFamily(
    name="vit",
    model_types=("vit",),
    settings=SETTINGS,
    prefixes=(*dinov2.PREFIXES, "vit."),
    text=None,
)

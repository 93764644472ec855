"""SigLIP 2's NaFlex models, which preserve the aspect ratio. Its other models use the `siglip` family."""

import math
from dataclasses import replace

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import clip, siglip
from mtmd.models.families.settings_table import Count, SettingsTable
from mtmd.preprocess.fixed import NaFlex

_PATCHES = TensorMapping(
    "vision_model.embeddings.patch_embedding.weight", einops_pattern="d c 1 y x -> d (y x c)"
)
_WEIGHTS = WeightMap(siglip.TENSORS | {"tower.stem.conv.weight": _PATCHES}, aliases=clip.STANDALONE_ALIASES)


SETTINGS = SettingsTable(
    siglip.SETTINGS,
    defaults={"resample": "bilinear_antialiased"},
    tensors=_WEIGHTS,
    sizing=NaFlex,
    max_patches=Count("preprocessor.max_num_patches", default=256),
    positions=Count("vision_config.num_patches", default=256),
    position_table=lambda s: math.isqrt(s["positions"]),
    table_resize="bilinear_antialiased",
)

FAMILY = replace(siglip.FAMILY, name="siglip2", model_types=("siglip2",), settings=SETTINGS)

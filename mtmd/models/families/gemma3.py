"""Gemma 3: a SigLIP tower on one square, pooled to 256 tokens."""

import math

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import siglip
from mtmd.models.families.common import SCALE_FACTOR
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsTable
from mtmd.preprocess.fixed import Square
from mtmd.projectors.averaging import AveragingHead

_ROOT, _PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"
_WEIGHTS = WeightMap(
    siglip.map_tower_tensors(_ROOT)
    | {
        "projector.norm": TensorMapping(
            f"{_PROJECTOR}.mm_soft_emb_norm", "mm.soft_emb_norm", is_zero_centered=True
        ),
        "projector.down.weight": TensorMapping(
            f"{_PROJECTOR}.mm_input_projection_weight", "mm.input_projection.weight", transposed=True
        ),
    },
    ignored=(".head.",),
    aliases=((_ROOT, "vision_tower"), (_ROOT, "model.vision_tower")),
)


_SIDES = "preprocessor.size.height", "preprocessor.size.width"
SETTINGS = SettingsTable(
    siglip.TOWER,
    defaults={"resample": "bilinear_antialiased", "out_width": 2304},
    supported={"preprocessor.do_pan_and_scan": False, **dict.fromkeys(_SIDES, lambda s: s["side"])},
    tensors=_WEIGHTS,
    sizing=Square,
    side=Setting(saved_as=_SIDES, read=lambda s: s["position_table"] * s["patch_size"]),
    tokens=Count(
        "mm_tokens_per_image",
        default=256,
        write=lambda s: (s["side"] // s["patch_size"] // s["merge_size"]) ** 2,
    ),
    merge_size=Setting(
        gguf=SCALE_FACTOR, default=lambda s: s["position_table"] // math.isqrt(s["tokens"]), gguf_default=4
    ),
    has_pooling_head=Setting("vision_config.vision_use_head", write=False),
    head=AveragingHead,
    norm_weights=True,
)

FAMILY = VlmFamily(
    name="gemma3",
    model_types=("gemma3",),
    projector_type="gemma3",
    settings=SETTINGS,
    prefixes=("vision_tower.", f"{_PROJECTOR}."),
    placeholder="<start_of_image>",
    pad="<image_soft_token>",
    prompt=lambda layout: ["\n\n<start_of_image>", layout.tokens, "<end_of_image>\n\n"],
)

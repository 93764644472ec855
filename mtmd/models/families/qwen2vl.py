"""Qwen2-VL: LayerNorm, quick GELU and full attention throughout."""

from dataclasses import replace

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import qwen25vl
from mtmd.models.families.common import LAYER_NORM_MERGER
from mtmd.models.families.settings_table import Setting, SettingsTable

_WEIGHTS = WeightMap(
    {
        **qwen25vl.WEIGHTS.mappings,
        "tower.blocks.{}.mlp.up": TensorMapping("visual.blocks.{}.mlp.fc1", "v.blk.{}.ffn_up"),
        "tower.blocks.{}.mlp.down": TensorMapping("visual.blocks.{}.mlp.fc2", "v.blk.{}.ffn_down"),
    }
)


# Here `hidden_size` is the text model's width, and `embed_dim` the tower's.
_OUT_WIDTH = "vision_config.out_hidden_size", "vision_config.hidden_size"
SETTINGS = SettingsTable(
    qwen25vl.BASE_SETTINGS,
    LAYER_NORM_MERGER,
    supported={"vision_config.hidden_act": "quick_gelu"},
    tensors=_WEIGHTS,
    video=qwen25vl.UntimedFramePairSampler,
    width=Setting("vision_config.embed_dim", default=1280),
    mlp_ratio=Setting("vision_config.mlp_ratio", write=lambda s: s["ffn_width"] // s["width"]),
    norm="layer",
    activation="quick_gelu",
    out_width=Setting(_OUT_WIDTH, saved_as=_OUT_WIDTH),
)

FAMILY = replace(
    qwen25vl.FAMILY,
    name="qwen2vl",
    model_types=("qwen2_vl",),
    projector_type="qwen2vl_merger",
    settings=SETTINGS,
)

"""DINOv2, with or without registers. The embedding is the class token, and there is no text encoder."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import clip
from mtmd.models.families.family import RetrievalFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.projectors.pooling import ClassTokenHead

_WITH_REGISTERS = "dinov2_with_registers"
_CLASSIFIER_PREFIXES = "dinov2.", f"{_WITH_REGISTERS}."

PREFIXES = "embeddings.", "encoder.", "layernorm."
LAYER = "encoder.layer.{}"
TENSORS = {
    "tower.stem.conv": TensorMapping("embeddings.patch_embeddings.projection"),
    "tower.stem.positions": TensorMapping("embeddings.position_embeddings", einops_pattern="n d -> 1 n d"),
    "tower.stem.class_token": TensorMapping("embeddings.cls_token", einops_pattern="n d -> 1 n d"),
    "tower.stem.registers": TensorMapping("embeddings.register_tokens", einops_pattern="n d -> 1 n d"),
    "tower.blocks.{}.norm1": TensorMapping(f"{LAYER}.norm1"),
    "tower.blocks.{}.attn.qkv": TensorMapping(
        tuple(f"{LAYER}.attention.attention.{part}" for part in ("query", "key", "value"))
    ),
    "tower.blocks.{}.attn.proj": TensorMapping(f"{LAYER}.attention.output.dense"),
    "tower.blocks.{}.scale1.weight": TensorMapping(f"{LAYER}.layer_scale1.lambda1"),
    "tower.blocks.{}.norm2": TensorMapping(f"{LAYER}.norm2"),
    "tower.blocks.{}.scale2.weight": TensorMapping(f"{LAYER}.layer_scale2.lambda1"),
    "tower.norm": TensorMapping("layernorm"),
}
_UNGATED_MLP = {
    "tower.blocks.{}.mlp.up": TensorMapping(f"{LAYER}.mlp.fc1"),
    "tower.blocks.{}.mlp.down": TensorMapping(f"{LAYER}.mlp.fc2"),
}
_GATED_MLP = {
    "tower.blocks.{}.mlp.gate": TensorMapping(f"{LAYER}.mlp.weights_in", chunk=(0, 2)),
    "tower.blocks.{}.mlp.up": TensorMapping(f"{LAYER}.mlp.weights_in", chunk=(1, 2)),
    "tower.blocks.{}.mlp.down": TensorMapping(f"{LAYER}.mlp.weights_out"),
}


def _build_weight_map(is_gated: bool) -> WeightMap:
    aliases = tuple(("", prefix) for prefix in _CLASSIFIER_PREFIXES)
    tensors = TENSORS | (_GATED_MLP if is_gated else _UNGATED_MLP)
    return WeightMap(tensors, ignored=("mask_token",), aliases=aliases)


def _has_registers(s: SettingsReader) -> bool:
    return bool(s.settings.get("model_type") == _WITH_REGISTERS)


SETTINGS = SettingsTable(
    clip.VIT,
    clip.RETRIEVAL,
    tensors=lambda s: _build_weight_map(s["is_gated"]),
    patch_size=Setting("patch_size", default=lambda s: 16 if _has_registers(s) else 14),
    image_size=Setting("image_size"),
    sizing=lambda s: clip.read_crop(s.settings),
    depth=Setting("num_hidden_layers"),
    width=Setting("hidden_size"),
    heads=Setting("num_attention_heads"),
    eps=Setting("layer_norm_eps"),
    is_gated=Setting("use_swiglu_ffn", default=False),
    ffn_width=lambda s: s.count_rows("tower.blocks.0.mlp.up.weight") // (2 if s["is_gated"] else 1),
    hidden_act=Setting(
        "hidden_act", default="gelu", read=lambda s: "swiglu" if s["is_gated"] else s.get_stored("hidden_act")
    ),
    table_resize=lambda s: "bicubic_antialiased" if _has_registers(s) else "bicubic",
    class_token=True,
    registers=Setting(
        "num_register_tokens",
        default=4,
        read=lambda s: (_has_registers(s) and s.get_stored("registers")) or None,
    ),
    layer_scale=True,
    final_norm=True,
    patch_bias=True,
    qkv_bias=Setting("qkv_bias", default=True),
    head=ClassTokenHead,
    out_width=lambda s: s["width"],
    projects=False,
)

FAMILY = RetrievalFamily(
    name="dinov2",
    model_types=("dinov2", _WITH_REGISTERS),
    settings=SETTINGS,
    weights=lambda config: _build_weight_map(config.tower.activation == "swiglu"),
    prefixes=(*PREFIXES, *_CLASSIFIER_PREFIXES),
    text=None,
)

"""DINOv3's ViT: DINOv2 with RoPE instead of a position embedding table."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.layers.vision_rope import CentredRope
from mtmd.models.families import dinov2, siglip
from mtmd.models.families.family import RetrievalFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.models.vision.stems import TokenStem

_BLOCK, _LAYER = "tower.blocks.{}", "layer.{}"
_TENSORS = dinov2.TENSORS | {
    "tower.stem.conv": TensorMapping("embeddings.patch_embeddings"),
    **{f"{_BLOCK}.norm{n}": TensorMapping(f"{_LAYER}.norm{n}") for n in (1, 2)},
    **{f"{_BLOCK}.scale{n}.weight": TensorMapping(f"{_LAYER}.layer_scale{n}.lambda1") for n in (1, 2)},
    f"{_BLOCK}.attn.qkv": TensorMapping(tuple(f"{_LAYER}.attention.{part}_proj" for part in "qkv")),
    **{f"{_BLOCK}.attn.{part}_bias": TensorMapping(f"{_LAYER}.attention.{part}_proj.bias") for part in "qv"},
    f"{_BLOCK}.attn.proj": TensorMapping(f"{_LAYER}.attention.o_proj"),
    **{f"{_BLOCK}.mlp.{part}": TensorMapping(f"{_LAYER}.mlp.{part}_proj") for part in ("gate", "up", "down")},
    "tower.norm": TensorMapping("norm"),
}
_GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu_exact"}


def build_weight_map(config: Config) -> WeightMap:
    """A model without registers still stores an empty `register_tokens` tensor."""
    has_registers = config.tower.stem.leading_tokens > 1
    ignored = ("mask_token",) if has_registers else ("mask_token", "register_tokens")
    return WeightMap(_TENSORS, ignored=ignored)


def _read_hidden_act(s: SettingsReader) -> object:
    declared = s.get_stored("hidden_act")
    return _GATED_ACTIVATIONS.get(str(declared), f"gated {declared}") if s["is_gated"] else declared


SETTINGS = SettingsTable(
    dinov2.SETTINGS,
    defaults={
        "patch_size": 16,
        "width": 384,
        "heads": 6,
        "eps": 1e-5,
        "registers": 0,
        "resample": "bilinear_antialiased",
        "image_mean": (0.485, 0.456, 0.406),
        "image_std": (0.229, 0.224, 0.225),
    },
    supported={"preprocessor.do_resize": True, "value_bias": lambda s: s["query_bias"]},
    tensors=WeightMap(_TENSORS),
    sizing=siglip.read_square,
    stem=TokenStem,
    registers=lambda s: s.get_stored("registers") or None,
    rope=CentredRope,
    rotary_base=Setting("rope_theta", default=100.0),
    is_gated=Setting("use_gated_mlp"),
    hidden_act=_read_hidden_act,
    ffn_width=lambda s: s.count_rows("tower.blocks.0.mlp.up.weight"),
    query_bias=Setting("query_bias", default=True),
    qkv_bias=Setting("key_bias", default=False),
    query_value_bias=lambda s: s["query_bias"] and not s["qkv_bias"],
    proj_bias=Setting("proj_bias", default=True),
    mlp_bias=Setting("mlp_bias", default=True),
)

FAMILY = RetrievalFamily(
    name="dinov3",
    model_types=("dinov3_vit",),
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("embeddings.", "layer.", "norm."),
    text=None,
)

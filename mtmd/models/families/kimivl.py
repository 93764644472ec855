"""Kimi-VL's MoonViT."""

import math
import re

import torch
from einops import rearrange
from torch import Tensor

from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import Config, TowerConfig
from mtmd.errors import CheckpointError
from mtmd.layers.vision_rope import Rope2d
from mtmd.models.families.common import (
    COMMON,
    HALF_STATISTICS,
    LAYER_NORM_MERGER,
    MAX_PIXELS,
    MIN_PIXELS,
    SCALE_FACTOR,
)
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsReader, SettingsTable
from mtmd.models.vision.stems import TableStem
from mtmd.preprocess.pad import Pad
from mtmd.projectors.merger import MergerHead

_RELEASE_KEYS = "general.name", "general.version", "general.finetune", "general.base_model.0.name"
BLOCK = "vision_tower.encoder.blocks.{}"
INTERLEAVED = "frequency side half"

TENSORS = {
    "tower.stem.conv": TensorMapping("vision_tower.patch_embed.proj", "v.patch_embd"),
    "tower.stem.positions": TensorMapping(
        "vision_tower.patch_embed.pos_emb.weight", "v.position_embd.weight", flat=("gguf",)
    ),
    "tower.blocks.{}.norm1": TensorMapping(f"{BLOCK}.norm0", "v.blk.{}.ln1"),
    "tower.blocks.{}.attn.proj": TensorMapping(f"{BLOCK}.wo", "v.blk.{}.attn_out"),
    "tower.blocks.{}.norm2": TensorMapping(f"{BLOCK}.norm1", "v.blk.{}.ln2"),
    "tower.blocks.{}.mlp.up": TensorMapping(f"{BLOCK}.mlp.fc0", "v.blk.{}.ffn_up"),
    "tower.blocks.{}.mlp.down": TensorMapping(f"{BLOCK}.mlp.fc1", "v.blk.{}.ffn_down"),
    "tower.norm": TensorMapping("vision_tower.encoder.final_layernorm", "v.post_ln"),
    "projector.norm": TensorMapping("multi_modal_projector.pre_norm", "mm.input_norm"),
    "projector.up": TensorMapping("multi_modal_projector.linear_1", "mm.1"),
    "projector.down": TensorMapping("multi_modal_projector.linear_2", "mm.2"),
}


def build_qkv_order(config: Config, layout: str) -> Tensor:
    """Return the stored index of each QKV row, for query and key heads with the einops `layout`.

    A RoPE pair has two halves, a frequency and a side (axis): Kimi stores the column first, mtmd the row.
    Permuting queries and keys identically changes no logit, so the kernels need only one layout.
    """
    tower = config.tower
    rotated, values = torch.arange(tower.qkv_width).tensor_split([-tower.kv_heads * tower.head_size])
    sizes = {"half": 2, "side": 2, "frequency": tower.head_size // 4}
    heads = rearrange(rotated, f"(head {layout}) -> head half side frequency", **sizes)
    return torch.cat([heads.flip(2).flatten(), values])


def build_weight_map(config: Config) -> WeightMap:
    order = build_qkv_order(config, INTERLEAVED)
    qkv = TensorMapping(f"{BLOCK}.wqkv", SPLIT_QKV, row_order={"safetensors": order, "gguf": order})
    return WeightMap(TENSORS | {"tower.blocks.{}.attn.qkv": qkv})


# K2.5 and transformers each store the same settings under different keys.
def _get_tower_keys(name: str) -> tuple[str, ...]:
    return f"vision_config.{name}", f"vision_config.vt_{name}"


def _get_image_keys(*names: str) -> tuple[str, ...]:
    return tuple(f"preprocessor.{group}{name}" for name in names for group in ("", "media_proc_cfg."))


def _infer_max_patches(s: SettingsReader) -> int:
    """Infer the limit, which llama.cpp's converter omits, from the release name."""
    is_2506 = any("2506" in re.split(r"[\W_]", str(s.settings.get(key, default=""))) for key in _RELEASE_KEYS)
    return 16384 if is_2506 or s.settings.get("model_type", default=None) == "kimi_k25" else 4096


def _read_tower(s: SettingsReader) -> TowerConfig:
    """Validate the width early, because `build_qkv_order` allocates memory proportional to it."""
    if (width := s.count_rows("tower.blocks.0.attn.proj.weight")) != s["width"]:
        raise CheckpointError(f"the blocks have width {width}, but the settings declare {s['width']}")
    return s.build_part(TowerConfig)


SETTINGS = SettingsTable(
    COMMON,
    LAYER_NORM_MERGER,
    defaults={"eps": 1e-5, "out_width": 7168, **HALF_STATISTICS},
    supported={
        "vision_config.merge_kernel_size": (2, 2),
        "vision_config.hidden_act": "gelu_pytorch_tanh",
        "projection_layer_norm_eps": 1e-5,
    },
    tensors=WeightMap(TENSORS),
    patch_size=Setting(_get_tower_keys("patch_size"), default=14),
    merge_size=Setting(gguf=SCALE_FACTOR, default=2),
    image_mean=Setting(_get_image_keys("image_mean")),
    image_std=Setting(_get_image_keys("image_std")),
    sizing=Pad,
    max_patches=Count(
        _get_image_keys("in_token_limit", "in_patch_limit", "max_patches"),
        default=_infer_max_patches,
        write=lambda s: max(1, s["max_pixels"] // s["patch_size"] ** 2),
    ),
    max_pixels=Setting(gguf=MAX_PIXELS, default=lambda s: s["max_patches"] * s["patch_size"] ** 2),
    # llama.cpp reads max_pixels only if min_pixels is present too.
    min_pixels=Setting(gguf=MIN_PIXELS, write=lambda s: (s["patch_size"] * s["merge_size"]) ** 2),
    max_side_patches=Count(
        _get_image_keys("patch_limit_on_one_side", "size.max_height"),
        default=512,
        write=lambda s: max(1, s["longest_edge"] // s["patch_size"]),
    ),
    longest_edge=Setting(gguf="mtmd.longest_edge", default=lambda s: s["max_side_patches"] * s["patch_size"]),
    tower=_read_tower,
    depth=Setting(_get_tower_keys("num_hidden_layers"), default=27),
    width=Setting(_get_tower_keys("hidden_size"), default=1152),
    heads=Setting(_get_tower_keys("num_attention_heads"), default=16),
    norm="layer",
    activation="gelu_tanh",
    patch_bias=True,
    rope=Rope2d,
    stem=TableStem,
    position_table=lambda s: math.isqrt(math.prod(s.get_shape("tower.stem.positions")[:-1])),
    table_resize="bicubic",
    final_norm=True,
    head=MergerHead,
)

FAMILY = VlmFamily(
    name="kimivl",
    model_types=("kimi_vl",),
    projector_type="kimivl",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("vision_tower.", "multi_modal_projector."),
    placeholder="<|media_start|>image<|media_content|><|media_pad|><|media_end|>",
    pad="<|media_pad|>",
    has_grid=True,
    prompt=lambda layout: ["<|media_start|>image<|media_content|>", layout.tokens, "<|media_end|>"],
)

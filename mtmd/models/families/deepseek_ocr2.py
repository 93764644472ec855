"""DeepSeek-OCR 2, in DeepSeek's and transformers' layouts: a Qwen2 with learned queries replaces CLIP."""

from dataclasses import replace
from typing import cast

from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.models.families import deepseek_ocr
from mtmd.models.families.common import MAX_TILES
from mtmd.models.families.settings_table import Count, Setting, SettingsTable
from mtmd.preprocess.overviews import TilesAndSquare
from mtmd.projectors.deep_encoder import QueryReaderHead

_QWEN = "model.qwen2_model"
_BLOCK, _LAYER = "projector.blocks.{}", f"{_QWEN}.model.model.layers.{{}}"
_WEIGHTS = WeightMap(
    deepseek_ocr.SAM_TENSORS
    | {
        f"{_BLOCK}.norm1": TensorMapping(f"{_LAYER}.input_layernorm", "v.blk.{}.ln1"),
        f"{_BLOCK}.attn.proj": TensorMapping(f"{_LAYER}.self_attn.o_proj", "v.blk.{}.attn_out"),
        f"{_BLOCK}.norm2": TensorMapping(f"{_LAYER}.post_attention_layernorm", "v.blk.{}.ln2"),
        f"{_BLOCK}.mlp.gate": TensorMapping(f"{_LAYER}.mlp.gate_proj", "v.blk.{}.ffn_gate"),
        f"{_BLOCK}.mlp.up": TensorMapping(f"{_LAYER}.mlp.up_proj", "v.blk.{}.ffn_up"),
        f"{_BLOCK}.mlp.down": TensorMapping(f"{_LAYER}.mlp.down_proj", "v.blk.{}.ffn_down"),
        "projector.norm": TensorMapping(f"{_QWEN}.model.model.norm", "v.post_ln"),
        "projector.tile_queries": TensorMapping(f"{_QWEN}.query_768.weight", "v.resample_query_768.weight"),
        "projector.overview_queries": TensorMapping(
            f"{_QWEN}.query_1024.weight", "v.resample_query_1024.weight"
        ),
    }
)


def build_weight_map(config: Config) -> WeightMap:
    head = cast(QueryReaderHead, config.head)
    sizes = head.reader_heads, head.reader_kv_heads, head.reader_kv_heads
    qkv = TensorMapping(
        tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"), SPLIT_QKV, proportions=sizes
    )
    return replace(_WEIGHTS, mappings={**_WEIGHTS.mappings, f"{_BLOCK}.attn.qkv": qkv})


def _sam_setting(name: str, original: str) -> Setting:
    return Setting((f"vision_config.sam_config.{name}", f"{deepseek_ocr.SAM_KEYS}.{original}"))


_ENCODER = "vision_config.encoder_config"
SETTINGS = SettingsTable(
    deepseek_ocr.SAM,
    supported={
        "vision_config.sam_config.hidden_act": "gelu",
        "vision_config.sam_config.layer_norm_eps": 1e-6,
        f"{_ENCODER}.hidden_act": "silu",
        f"{_ENCODER}.rms_norm_eps": 1e-6,
        "preprocessor.crop_to_patches": True,
        "preprocessor.background_color": (127, 127, 127),
    },
    tensors=_WEIGHTS,
    sizing=TilesAndSquare,
    tile_size=Setting("preprocessor.tile_size", "mtmd.tile_size", 768),
    max_tiles=Setting("preprocessor.max_patches", MAX_TILES, 6),
    depth=_sam_setting("num_hidden_layers", "layers"),
    width=_sam_setting("hidden_size", "width"),
    heads=_sam_setting("num_attention_heads", "heads"),
    global_blocks=_sam_setting("global_attn_indexes", "global_attn_indexes"),
    sam_window=Setting(("vision_config.sam_config.window_size", "vision_config.window_size")),
    head=QueryReaderHead,
    reader_depth=Setting((f"{_ENCODER}.num_hidden_layers", "vision_config.layers")),
    reader_heads=Setting(
        (f"{_ENCODER}.num_attention_heads", "vision_config.num_attention_heads"), default=14
    ),
    reader_kv_heads=Count(f"{_ENCODER}.num_key_value_heads", "clip.vision.attention.head_count_kv", 2),
    reader_rotary_base=Setting(f"{_ENCODER}.rope_parameters.rope_theta", "mtmd.reader_rotary_base", 1e6),
)

FAMILY = replace(
    deepseek_ocr.FAMILY,
    name="deepseek_ocr2",
    model_types=("deepseek_ocr2",),
    projector_type="deepseekocr2",
    settings=SETTINGS,
    weights=build_weight_map,
    detectors={
        "deepseek_ocr": lambda checkpoint: "vision_config.width.qwen2-0-5b.dim" in checkpoint.settings.values
    },
)

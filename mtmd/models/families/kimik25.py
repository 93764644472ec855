"""Kimi K2.5: for images, Kimi-VL's tower with different tensor names."""

from dataclasses import replace

from mtmd.checkpoint.formats.weight_map import FUSED_QKV, TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.models.families import kimivl


def build_weight_map(config: Config) -> WeightMap:
    safetensors_order = kimivl.build_qkv_order(config, kimivl.INTERLEAVED)
    gguf_order = kimivl.build_qkv_order(config, "side frequency half")
    overrides = {
        "tower.stem.conv": replace(
            kimivl.TENSORS["tower.stem.conv"], alias="vision_tower.encoder.patch_embed.proj"
        ),
        "tower.stem.positions": replace(kimivl.TENSORS["tower.stem.positions"], flat=()),
        "tower.blocks.{}.attn.qkv": TensorMapping(
            f"{kimivl.BLOCK}.wqkv",
            FUSED_QKV,
            row_order={"safetensors": safetensors_order, "gguf": gguf_order},
        ),
        "projector.norm": TensorMapping("mm_projector.pre_norm", "mm.input_norm"),
        "projector.up": TensorMapping("mm_projector.proj.0", "mm.1"),
        "projector.down": TensorMapping("mm_projector.proj.2", "mm.2"),
    }
    return WeightMap(kimivl.TENSORS | overrides, ignored=("time_weight",))


FAMILY = replace(
    kimivl.FAMILY,
    name="kimik25",
    model_types=("kimi_k25",),
    projector_type="kimik25",
    weights=build_weight_map,
    prefixes=("vision_tower.", "mm_projector."),
    placeholder="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
    prompt=lambda layout: ["<|media_begin|>image<|media_content|>", layout.tokens, "<|media_end|>"],
)

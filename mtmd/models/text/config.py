"""A text model's settings from config.json. A setting that the decoder does not implement is rejected."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtmd.checkpoint.formats.interface import Settings
from mtmd.errors import CheckpointError
from mtmd.layers.config import BlockConfig
from mtmd.layers.text_rope import Rope


@dataclass(frozen=True)
class _Architecture:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of the keys that config.json may omit."""
    qkv_bias: bool = False
    qk_norm: bool = False
    mrope: Literal["sections", "interleaved"] | None = None


_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA |= {"vocab_size": 32000, "max_position_embeddings": 2048}
_COMMON = _LLAMA | {"rms_norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL = _COMMON | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _COMMON | {"intermediate_size": 22016, "num_key_value_heads": 32}
_QWEN |= {"vocab_size": 151936, "max_position_embeddings": 32768}
_ARCHITECTURES = {
    "llama": _Architecture(_COMMON),
    "granite": _Architecture(_COMMON | {"attention_multiplier": 1.0}),
    "mistral": _Architecture(_MISTRAL | {"use_sliding_window": True, "sliding_window": 4096}),
    "qwen2": _Architecture(_QWEN | {"sliding_window": 4096}, qkv_bias=True),
    "dots_ocr": _Architecture(_QWEN | {"sliding_window": 4096}, qkv_bias=True),
    "qwen3": _Architecture(_QWEN | {"sliding_window": 4096, "head_dim": 128}, qk_norm=True),
    "qwen2_vl": _Architecture({"sliding_window": 4096}, qkv_bias=True, mrope="sections"),
    "qwen2_5_vl": _Architecture({"sliding_window": 4096}, qkv_bias=True, mrope="sections"),
    "qwen3_vl": _Architecture({"head_dim": 128}, qk_norm=True, mrope="interleaved"),
    "paddleocr_vl": _Architecture({"head_dim": 128}, mrope="sections"),
}
_REQUIRED_VALUES = {"hidden_act": "silu", "use_bias": False, "is_causal": True}
MAX_LAYERS = 1024


class Multipliers(NamedTuple):
    """Granite's multipliers. All but `embedding` are folded into the weights when they are read."""

    embedding: float = 1.0
    queries: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    block: BlockConfig
    num_layers: int
    vocab_size: int
    context: int
    rope: Rope
    has_mrope: bool
    tie_word_embeddings: bool
    multipliers: Multipliers

    @classmethod
    def read(cls, tree: Mapping[str, Any]) -> "DecoderConfig":
        text_config = tree["text_config"] if isinstance(tree.get("text_config"), dict) else tree
        model_type = str(text_config.get("model_type")).removesuffix("_text")
        if (architecture := _ARCHITECTURES.get(model_type)) is None:
            raise CheckpointError(f"model_type={model_type!r:.40} is not one of {', '.join(_ARCHITECTURES)}")
        if tree.get("quantization_config") or text_config.get("quantization_config"):
            raise CheckpointError("quantization_config is not supported")
        settings = Settings({**architecture.defaults, **text_config})
        if settings.get("use_sliding_window", default=False) and settings.get("sliding_window", default=None):
            raise CheckpointError("sliding_window is not supported")
        for key, supported in _REQUIRED_VALUES.items():
            settings.require_value(key, supported)

        block = _parse_block_config(settings, architecture)
        return cls(
            block=block,
            num_layers=settings.get_count("num_hidden_layers", max_value=MAX_LAYERS),
            vocab_size=settings.get_count("vocab_size"),
            context=settings.get_count("max_position_embeddings"),
            rope=_parse_rope(settings, architecture, block.head_size),
            has_mrope=architecture.mrope is not None,
            tie_word_embeddings=any(section.get("tie_word_embeddings") for section in (tree, text_config)),
            multipliers=_parse_multipliers(settings, block) if model_type == "granite" else Multipliers(),
        )


def _parse_block_config(settings: Settings, architecture: _Architecture) -> BlockConfig:
    width = settings.get_count("hidden_size", max_value=2**16)
    heads = settings.get_count("num_attention_heads", max_value=2**10)
    kv_heads = settings.get_count("num_key_value_heads", default=heads)
    head_size = settings.get_count("head_dim", default=width // heads, max_value=2**10)
    if heads % kv_heads or head_size % 2:
        raise CheckpointError(
            f"num_attention_heads={heads} must be a multiple of num_key_value_heads={kv_heads}, "
            f"and head_dim={head_size} must be even"
        )
    has_bias = bool(settings.get("attention_bias", default=False))
    return BlockConfig(
        width=width,
        ffn_width=settings.get_count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm="rms",
        eps=settings.get_float("rms_norm_eps"),
        activation="swiglu",
        qkv_bias=has_bias or architecture.qkv_bias,
        proj_bias=has_bias and not architecture.qkv_bias,
        mlp_bias=bool(settings.get("mlp_bias", default=False)),
        qk_norm=architecture.qk_norm,
    )


def _parse_rope(settings: Settings, architecture: _Architecture, head_size: int) -> Rope:
    # transformers 5 keeps all RoPE settings together. Earlier, `rope_theta` was outside `rope_scaling`.
    rope_values = settings.values.get("rope_scaling") or settings.values.get("rope_parameters") or {}
    if not isinstance(rope_values, dict):
        raise CheckpointError(f"rope_scaling or rope_parameters must be an object, not {rope_values!r:.40}")
    settings = Settings({**settings.values, **rope_values})
    axes = _parse_mrope_axes(settings, architecture, head_size // 2)
    return Rope(_compute_frequencies(settings, head_size), axes)


def _compute_frequencies(settings: Settings, head_size: int) -> NDArray[np.float32]:
    settings.require_value("partial_rotary_factor", 1.0)
    frequencies = 1 / settings.get_float("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
    rope_type = settings.get("rope_type", "type", default="default")
    if rope_type == "linear":
        frequencies /= settings.get_float("factor")
    elif rope_type == "llama3":  # scales low frequencies, keeps high ones, and interpolates between them
        rotations = settings.get_count("original_max_position_embeddings") * frequencies / math.tau
        limits = (settings.get_float("low_freq_factor"), settings.get_float("high_freq_factor"))
        frequencies *= np.interp(rotations, limits, (1 / settings.get_float("factor"), 1))
    elif rope_type not in ("default", "mrope"):
        raise CheckpointError(f"rope_type={rope_type!r:.40} is not supported")
    return frequencies.astype(np.float32)


def _parse_mrope_axes(settings: Settings, architecture: _Architecture, pair_count: int) -> NDArray[np.int64]:
    if architecture.mrope is None:
        return np.zeros(pair_count, np.int64)
    sections = settings.get("mrope_section")
    are_counts = isinstance(sections, tuple) and all(type(count) is int and count > 0 for count in sections)
    if not are_counts or len(sections) != 3 or sum(sections) != pair_count:
        raise CheckpointError(f"mrope_section must be three positive integers that sum to {pair_count}")
    if architecture.mrope == "sections":
        return np.repeat(np.arange(3), sections)
    cycles, axes = np.divmod(np.arange(pair_count), 3)
    return np.where(cycles < np.take(sections, axes), axes, 0)


def _parse_multipliers(settings: Settings, block: BlockConfig) -> Multipliers:
    return Multipliers(
        embedding=settings.get_float("embedding_multiplier", default=1.0),
        queries=settings.get_float("attention_multiplier") * block.head_size**0.5,
        residual=settings.get_float("residual_multiplier", default=1.0),
        logits=1 / settings.get_float("logits_scaling", default=1.0),
    )

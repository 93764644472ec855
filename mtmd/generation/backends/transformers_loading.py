"""Loads only the text model of a transformers checkpoint."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.quantizers.auto import AutoHfQuantizer

from mtmd.checkpoint.formats.adapter import normalize_tensor_name
from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint, read_json
from mtmd.devices import choose_device
from mtmd.errors import CheckpointError, Error, brief
from mtmd.generation.backends.interface import BackendOptions
from mtmd.generation.backends.model_metadata import count_deepstack_layers
from mtmd.generation.backends.transformers_backend import TransformersBackend
from mtmd.generation.backends.transformers_utils import hide_progress, pack_linear_layers, suppress_warnings
from mtmd.generation.tokenizer import HfTokenizer, choose_template, get_backend_tokenizer
from mtmd.generation.tokenizer_files import MISTRAL_TYPES
from mtmd.kernels.selection import select_float_dtype
from mtmd.models.families import find_family_by_type
from mtmd.models.text.weights import NON_WEIGHT_NAME_PARTS

_HINT = "a GGUF of the model may run instead, and mtmd embed needs only the tower"
_DRAFT_LAYER_KEYS = "num_nextn_predict_layers", "num_mtp_modules"
_CONFIG_FILES = re.compile(r"[^/]+\.(json|jinja|txt|model|tiktoken)")
_TEXT_EMBEDDING = re.compile(r"(.*(?:text|language)_model\.(?:model\.)?)embed_tokens\.weight")
# `save_pretrained` names Kimi K2.5's layers "blocks".
_RENAMES = {r"^language_model\.lm_head": "lm_head", r"^model\.blocks\.": "model.layers."}
_NEEDS_FULL_MODEL = ("minimax_m3_vl",)  # only the full model maps its text model's published names
_TEXT_TYPES = {"kimi_vl": "deepseek_v3", "dots_ocr": "qwen2", "deepseek_vl_v2": "deepseek_ocr2_text"}
"""The text model's type, for the model types of which transformers implements only that."""


class TextCheckpoint:
    """A checkpoint that transformers can run, validated from its config files before weights are fetched."""

    def __init__(self, repository: Repository) -> None:
        self._repository, self._checkpoint = repository, SafetensorsCheckpoint(repository)
        stored = read_json(repository, "config.json")
        _validate_model_type(stored.get("model_type"))
        for file in sorted(filter(_CONFIG_FILES.fullmatch, repository.files)):
            repository.fetch(file)
        self._directory = repository.fetch("config.json").parent
        with _wrap_errors("transformers cannot load it"):
            self._config = _read_config(self._directory, stored)
            if not _has_text_model(self._config):
                raise CheckpointError(f"a {stored['model_type']} model cannot generate text")
            _copy_quantization_config(self._config, stored)
        with _wrap_errors(
            "its tokenizer cannot be loaded without running code from the checkpoint, or is damaged"
        ):
            # LightOnOCR is a Mistral 3 with Qwen's tokenizer, so check the text model. Either value also
            # disables mistral-common's tokenizer, which supports no templates or special tokens.
            is_mistral = self._config.get_text_config(decoder=True).model_type in MISTRAL_TYPES
            options = {"config": self._config, "trust_remote_code": False, "fix_mistral_regex": is_mistral}
            # These models' remote code targets transformers 4, which honored this setting.
            if stored.get("model_type") in _TEXT_TYPES:
                settings = read_json(repository, "tokenizer_config.json", required=False)
                options |= {"add_bos_token": True} if settings.get("add_bos_token") else {}
            self._tokenizer = AutoTokenizer.from_pretrained(self._directory, **options)
        if len(self._tokenizer) <= len(self._tokenizer.added_tokens_decoder):
            raise CheckpointError(f"the tokenizer's files are missing; {_HINT}")
        self._template = choose_template(repository, self._tokenizer.chat_template)

    def load(self, options: BackendOptions, *, headless: bool = False) -> TransformersBackend:
        """Load the model. If `headless`, it returns the last hidden state instead of logits."""
        for file in sorted(set(self._checkpoint.shards.values())):
            self._repository.fetch(file)
        with _wrap_errors("transformers cannot load it"):
            model = _load_model(self._directory, self._config, self._checkpoint, options, headless)
        _merge_adapter(model, self._checkpoint)
        pack_linear_layers(model, model.get_input_embeddings().weight)
        tokenizer = HfTokenizer(
            get_backend_tokenizer(self._tokenizer),
            self._tokenizer.special_tokens_map,
            self._template,
            model.generation_config.eos_token_id,
            has_processor=type(self._config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        )
        layers = count_deepstack_layers(self._checkpoint.settings)
        mrope = _count_mrope_axes(self._checkpoint.settings)
        return TransformersBackend(model, tokenizer, options, deepstack_layers=layers, mrope=mrope)


@contextmanager
def _wrap_errors(message: str) -> Iterator[None]:
    try:
        with suppress_warnings(), hide_progress():
            yield
    except Error:
        raise
    except Exception as error:  # transformers raises many types for a checkpoint that it cannot use
        raise CheckpointError(f"{message}: {brief(error)}; {_HINT}") from error


def _validate_model_type(model_type: object) -> None:
    if str(model_type) not in {*CONFIG_MAPPING, *_TEXT_TYPES}:
        raise CheckpointError(
            f"transformers {transformers.__version__} does not know the model type {model_type!r:.60}, "
            f"and no code from a checkpoint is run; {_HINT}"
        )


def _has_text_model(config: Any) -> bool:
    text = config.get_text_config(decoder=True)
    return type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _copy_quantization_config(config: Any, stored: dict[str, Any]) -> None:
    """Copy the full model's quantization config to the text model, which is the only part loaded."""
    text = config.get_text_config(decoder=True)
    quantization = stored.get("quantization_config") or getattr(text, "quantization_config", None) or {}
    # Merged or converted models keep stale configs. If they are quantized, their scales are rejected later.
    has_method = {"quant_method", "load_in_4bit", "load_in_8bit"} & set(quantization)
    if has_method and quantization.get("format") != "dense":
        text.quantization_config = quantization
        quantizer = AutoHfQuantizer.from_config(dict(quantization), pre_quantized=True)
        quantizer.validate_environment(device_map=None)
    else:
        for target in (config, text):
            vars(target).pop("quantization_config", None)


def _count_mrope_axes(settings: Settings) -> int:
    """Return the family's M-RoPE axis count, or infer it from config.json if there is no family."""
    family = find_family_by_type(settings.get("model_type", default=None))
    return family.mrope if family else 3 * any(key.endswith(".mrope_section") for key in settings.values)


def _read_config(directory: Path, stored: dict[str, Any]) -> Any:
    if text_type := _TEXT_TYPES.get(stored.get("model_type", "")):
        text = stored.get("text_config") or stored.get("language_config") or stored
        text = {k: v for k, v in text.items() if k not in ("model_type", "auto_map", "vision_config")}
        if text_type == "deepseek_ocr2_text":
            return _build_deepseek_ocr_config(text)
        return AutoConfig.for_model(text_type, **text)
    return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def _build_deepseek_ocr_config(text: dict[str, Any]) -> Any:
    """Both DeepSeek-OCR versions share a text model, which transformers builds only inside version 2."""
    if text.get("use_mla", True):
        raise CheckpointError(f"use_mla is true, so this model is not DeepSeek-OCR; {_HINT}")
    dense_count = text.get("first_k_dense_replace", 0)
    layer_types = ["dense" if index < dense_count else "sparse" for index in range(text["num_hidden_layers"])]
    empty = {"num_hidden_layers": 0, "hidden_size": 8, "num_attention_heads": 1}
    vision = {"sam_config": empty, "encoder_config": empty}
    return AutoConfig.for_model(
        "deepseek_ocr2", text_config=text | {"mlp_layer_types": layer_types}, vision_config=vision
    )


def _load_model(
    directory: Path, config: Any, checkpoint: SafetensorsCheckpoint, options: BackendOptions, headless: bool
) -> Any:
    text = config.get_text_config(decoder=True)
    is_standalone = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in _NEEDS_FULL_MODEL
    if not is_standalone and hasattr(config, "vision_config"):
        # transformers cannot build this text model without its tower, so give the tower no blocks.
        config.vision_config.num_hidden_layers, config.vision_config.deepstack_visual_indexes = 0, []
        model = _from_pretrained(AutoModelForImageTextToText, directory, config, None, options, headless)
        return _TextModel(model)
    prefixes = [match[1] for name in checkpoint.names if (match := _TEXT_EMBEDDING.fullmatch(name))]
    renames = {f"^{re.escape(prefix)}": "model." for prefix in prefixes} | _RENAMES if prefixes else None
    return _from_pretrained(AutoModelForCausalLM, directory, text, renames, options, headless)


def _from_pretrained(
    auto_class: Any,
    directory: Path,
    config: Any,
    renames: dict[str, str] | None,
    options: BackendOptions,
    headless: bool,
) -> Any:
    device = choose_device(options.device)
    model, loading_info = auto_class.from_pretrained(
        directory,
        config=config,
        dtype=select_float_dtype(options.precision, device),
        key_mapping=renames,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
    )
    if headless:
        model.set_output_embeddings(torch.nn.Identity())
    # transformers would initialize missing or mismatched tensors randomly and continue.
    prefixes = _get_required_prefixes(model)
    required = (name for name in loading_info["missing_keys"] if not (headless and "lm_head" in name))
    if missing := [name for name in required if name.startswith(prefixes)]:
        raise CheckpointError(f"the text model's tensor {min(missing)} is missing")
    if mismatched := [name for name, *_ in loading_info["mismatched_keys"] if name.startswith(prefixes)]:
        raise CheckpointError(f"the text model's tensor {min(mismatched)} does not match config.json")
    if unused := _find_unused_tensors(model, loading_info["unexpected_keys"]):
        raise CheckpointError(
            f"the text model's tensor {min(unused)} would go unused, which gives wrong answers; {_HINT}"
        )
    return model.to(device)


@torch.no_grad()
def _merge_adapter(model: Any, checkpoint: SafetensorsCheckpoint) -> None:
    """Merge the adapter into `model`, since transformers loaded only the base weights."""
    if (adapter := checkpoint.adapter) is None:
        return
    stored = {normalize_tensor_name(name): name for name in checkpoint.names}
    loaded = dict(model.get_decoder().named_parameters())
    if (head := getattr(model, "head", None) or model.get_output_embeddings()) is not None:
        loaded |= head.named_parameters("lm_head")
    for target in sorted(adapter.decoder_targets):
        merged = checkpoint.read(stored[target])
        if target not in loaded or loaded[target].shape != merged.shape:
            raise CheckpointError(f"transformers rearranges {target}, so merge {adapter.name} with PEFT")
        loaded[target].copy_(merged)


def _get_required_prefixes(model: Any) -> tuple[str, ...]:
    """Return the prefixes of the tensors that must load: all, except those of an unused tower."""
    return _get_decoder_prefixes(model) if hasattr(model.config, "vision_config") else ("",)


def _get_decoder_prefixes(model: Any) -> tuple[str, ...]:
    names = {module: name for name, module in model.named_modules()}
    parts = *model.get_decoder().children(), model.get_output_embeddings()
    return tuple(f"{names[part]}." for part in parts if part in names)


def _find_unused_tensors(model: Any, unexpected: Collection[str]) -> list[str]:
    """Return the `unexpected` tensors of the decoder or head, excluding towers and speculative drafts."""
    decoder, prefixes = model.get_decoder(), _get_decoder_prefixes(model)
    # DeepSeek, GLM and MiniMax store their draft modules as additional layers.
    depth, *counts = (
        getattr(decoder.config, name, None) or 0 for name in ("num_hidden_layers", *_DRAFT_LAYER_KEYS)
    )
    ignored = (*(f".layers.{index}." for index in range(depth, depth + max(counts))), *NON_WEIGHT_NAME_PARTS)
    names = (name for name in unexpected if name.startswith(prefixes))
    return [name for name in names if not any(part in name for part in ignored)]


class _TextModel(torch.nn.Module):
    """A vision-language model's decoder and head, with the interface of a causal LM."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.head = model.get_decoder(), model.get_output_embeddings()
        self.config, self.generation_config = self.decoder.config, model.generation_config
        self.get_input_embeddings, self.get_decoder = self.decoder.get_input_embeddings, lambda: self.decoder

    def forward(self, logits_to_keep: int, **inputs: Any) -> CausalLMOutputWithPast:
        output = self.decoder(**inputs)
        logits = self.head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, cache=output.cache)

"""A PEFT adapter, which is merged into each tensor when the tensor is read."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from mtmd.errors import CheckpointError, brief

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# transformers nests submodels differently in files and in memory, and PEFT adds its own wrappers.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:(?:base_model|model|language_model|base_layer)\.|text_model\.(?=layers|embed_tokens|norm))"
    r"|(?<=vision_tower\.)vision_model\."
)
_LORA_TENSOR_NAME = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_MTMD_PREFIXES = "tower.", "projector."
_DECODER_PREFIXES = "layers.", "embed_tokens.", "norm.", "lm_head."
_EMBEDDING_NAME = "embed_tokens.weight"
_HEAD_NAME = "lm_head.weight"
# An allowlist, because each new PEFT variant adds a setting. Any other setting must be disabled.
_SUPPORTED_SETTINGS = {
    # Metadata, and options that only affect training.
    *("auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision", "task_type"),
    *("inference_mode", "lora_dropout", "megatron_config", "megatron_core", "runtime_config"),
    # The stored tensors' names and shapes reflect these.
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save"),
    *("bias", "ensure_weight_tying", "r", "rank_pattern", "use_dora"),
    # The merge reads these.
    *("alpha_pattern", "fan_in_fan_out", "lora_alpha", "use_rslora"),
    # These have no effect unless `init_lora_weights` or `use_qalora` selects them.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "qalora_group_size"),
    "init_lora_weights",
}
# The values of `init_lora_weights`, in lower case, that do not modify the base weights.
_SUPPORTED_INITIALIZATIONS = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"


def normalize_tensor_name(name: str) -> str:
    return _WRAPPERS.sub("", name).replace("mlp_AR.", "projector.")  # PaddleOCR-VL's


@dataclass(frozen=True, eq=False)
class Adapter:
    """LoRA, rsLoRA or DoRA, with any `modules_to_save`. The names of its targets are normalised."""

    name: str
    settings: Mapping[str, Any]
    file: Path

    def __post_init__(self) -> None:
        if (peft_type := self.settings.get("peft_type")) != "LORA":
            raise CheckpointError(f"its peft_type is {peft_type!r:.40}, and only LORA can be merged")
        initialization = self.settings.get("init_lora_weights", True)
        if str(initialization).lower() not in _SUPPORTED_INITIALIZATIONS:
            raise CheckpointError(
                f"init_lora_weights={initialization!r:.40} may have modified the base weights; "
                "merge this adapter with PEFT"
            )
        for key, value in self.settings.items():
            is_disabled = value is None or value is False or value == []
            if key not in _SUPPORTED_SETTINGS and not is_disabled:
                raise CheckpointError(f"{key:.60}={value!r:.40} is not supported; merge it with PEFT")
        if not self.targets:
            raise CheckpointError(f"{ADAPTER_WEIGHTS_FILE} holds no tensors")

    @cached_property
    def targets(self) -> dict[str, dict[str, Any]]:
        """For each target tensor: "full", or "A", "B", any "magnitude_vector" and the stored "name"."""
        try:
            tensors = safetensors.torch.load_file(self.file, backend="pread")
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"{self.file.name} is truncated or damaged: {brief(error)}") from error
        targets = defaultdict[str, dict[str, Any]](dict)
        for name, tensor in tensors.items():
            if match := _LORA_TENSOR_NAME.fullmatch(name):
                parts = targets[normalize_tensor_name(f"{match[1]}.weight")]
                parts[match[2]] = tensor
                if match[2] == "A" or "name" not in parts:  # a magnitude's name does not mark an embedding
                    parts["name"] = name
            else:
                targets[normalize_tensor_name(name)]["full"] = tensor
        return dict(targets)

    @property
    def has_mtmd_names(self) -> bool:
        """Whether it was trained on `load_model`'s module, and not on transformers'."""
        return all(name.startswith(_MTMD_PREFIXES) for name in self.targets)

    @property
    def decoder_targets(self) -> set[str]:
        return {name for name in self.targets if name.startswith(_DECODER_PREFIXES)}

    @property
    def modifies_tower(self) -> bool:
        return len(self.decoder_targets) < len(self.targets)

    def compute_fingerprint(self) -> bytes:
        scales = [self.settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return hashlib.sha256(repr(scales).encode() + self.file.read_bytes()).digest()

    def has_target(self, name: str) -> bool:
        return normalize_tensor_name(name) in self.targets

    def validate_targets(self, names: Collection[str]) -> None:
        """Reject the adapter if any of its targets is not in `names`."""
        model_names = set(map(normalize_tensor_name, names))
        is_tied = _EMBEDDING_NAME in model_names and _HEAD_NAME not in model_names
        if is_tied and self.targets.keys() & {_EMBEDDING_NAME, _HEAD_NAME}:
            raise CheckpointError(
                f"the adapter {self.name} modifies embed_tokens or lm_head, which are tied in this model; "
                "merge it with PEFT"
            )
        if unused := self.targets.keys() - model_names:
            raise self._build_mismatch_error(f"modifies {min(unused)}, which this model does not have")

    def merge(self, name: str, tensor: Tensor) -> Tensor:
        """Return `tensor` with its update merged, in float32: bfloat16 would round most of an update away."""
        if (parts := self.targets.get(normalize_tensor_name(name))) is None:
            return tensor
        weight: Tensor = parts.get("full", tensor).to(torch.float32, copy=True)
        try:
            weight = self._add_low_rank_update(weight, parts) if "name" in parts else weight
            shape_matches = weight.shape == tensor.shape
        except (RuntimeError, KeyError, TypeError, ValueError, IndexError, ZeroDivisionError, re.error):
            shape_matches = False
        if not shape_matches:
            raise self._build_mismatch_error(f"does not match {name}, whose shape is {list(tensor.shape)}")
        return weight.contiguous()

    def _add_low_rank_update(self, weight: Tensor, parts: Mapping[str, Any]) -> Tensor:
        rank = len(parts["A"])
        alpha = self._get_alpha(parts["name"])
        scale = alpha / rank ** (0.5 if self.settings.get("use_rslora") else 1)
        is_transposed = ".lora_embedding_" in parts["name"] or self.settings.get("fan_in_fan_out")
        matrix = weight.T if is_transposed else weight.flatten(1)
        matrix = matrix.addmm(parts["B"].float().flatten(1), parts["A"].float().flatten(1), alpha=scale)
        if (magnitudes := parts.get("magnitude_vector")) is not None:
            matrix = functional.normalize(matrix, dim=1) * magnitudes.view(-1, 1)
        return matrix.T if is_transposed else matrix.view_as(weight)

    def _get_alpha(self, tensor_name: str) -> Any:
        """Match `alpha_pattern` as PEFT's `get_pattern_key` does: on the module's path in the base model."""
        module_path = tensor_name.partition(".lora_")[0].removeprefix("base_model.model.")
        alphas = dict(self.settings.get("alpha_pattern") or {})
        key = next((key for key in alphas if re.match(rf"(.*\.)?({key})$", module_path)), module_path)
        return alphas.get(key, self.settings["lora_alpha"])

    def _build_mismatch_error(self, cause: str) -> CheckpointError:
        base = self.settings.get("base_model_name_or_path")
        return CheckpointError(
            f"the adapter {self.name} {cause}; use the model that it was trained on"
            + (f", {base!s:.200}" if base else "")
            + ", or merge it with PEFT"
        )

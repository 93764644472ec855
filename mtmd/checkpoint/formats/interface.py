"""The interface that safetensors and GGUF checkpoints share, and its implementation for a state dict."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from mtmd.errors import CheckpointError

CheckpointFormat = Literal["safetensors", "gguf"]
GGUF_ADAPTER_MESSAGE = (
    "this is a LoRA adapter in GGUF, not a model; merge it with llama.cpp's llama-export-lora"
)
REQUIRED: Any = object()
MAX_COUNT = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """A checkpoint's settings under dotted keys. A getter tries its `keys` in order."""

    values: Mapping[str, Any]
    tree: Mapping[str, Any] | None = None
    """The nested JSON that `values` was flattened from, if any."""

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Settings":
        return cls(dict(_flatten_tree(tree)), tree)

    def get(self, *keys: str, default: Any = REQUIRED) -> Any:
        for value in map(self.values.get, keys):
            if value is not None:
                return tuple(value) if isinstance(value, list) else value
        if default is REQUIRED:
            raise CheckpointError(f"the setting {keys[0]} is missing")
        return default

    def get_count(self, *keys: str, default: Any = REQUIRED, max_value: int = MAX_COUNT) -> int:
        """Return an integer from 1 to `max_value`, which is safe to use before the config is validated."""
        value = self.get(*keys, default=default)
        if type(value) is not int or not 1 <= value <= max_value:
            raise CheckpointError(f"the setting {keys[0]} must be from 1 to {max_value}, not {value!r:.60}")
        return value

    def get_float(self, key: str, default: Any = REQUIRED) -> float:
        value = self.get(key, default=default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise CheckpointError(f"the setting {key} must be a positive number, not {value!r:.60}")
        return float(value)

    def require_value(self, key: str, supported: Any) -> None:
        """Reject any value of `key` but `supported`: such a model would load and compute wrong results."""
        value = self.get(key, default=supported)
        are_floats = isinstance(value, float) and isinstance(supported, float)
        if value != supported and not (are_floats and math.isclose(value, supported, rel_tol=1e-4)):
            raise CheckpointError(f"{key} is {value!r:.40}, and only {supported!r} is supported")


class Checkpoint(Protocol):
    """Settings and named tensors. Errors omit the checkpoint's name, which the loader adds."""

    @property
    def format(self) -> CheckpointFormat: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def names(self) -> Collection[str]: ...

    def get_shape(self, name: str) -> tuple[int, ...]: ...

    def get_stored_dtype(self, name: str) -> str: ...

    def read(self, name: str) -> Tensor:
        """Read one tensor into newly allocated memory, so that the file adds nothing to the resident size."""


@dataclass(frozen=True)
class InMemoryCheckpoint:
    """A loaded model's state dict. The keys of `tensors` are the names in a safetensors file."""

    settings: Settings
    tensors: Mapping[str, Tensor]
    format: CheckpointFormat = "safetensors"

    @property
    def names(self) -> Collection[str]:
        return self.tensors.keys()

    def get_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._get_tensor(name).shape)

    def get_stored_dtype(self, name: str) -> str:
        return str(self._get_tensor(name).dtype)

    def read(self, name: str) -> Tensor:
        return self._get_tensor(name).detach().to("cpu", copy=True).contiguous()

    def _get_tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise build_missing_error(name)
        tensor = self.tensors[name]
        if tensor.is_meta:
            raise CheckpointError(f"the tensor {name} is not in memory; load the tower without offloading")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"the tensor {name} is {tensor.dtype}; load the tower unquantised")
        return tensor


def build_missing_error(name: str) -> CheckpointError:
    return CheckpointError(f"the tensor {name} is missing")


def _flatten_tree(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flatten_tree(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

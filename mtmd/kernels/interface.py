"""The interface of a set of kernels.

Kernels write into memory that the caller owns, so that all blocks share one set of buffers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import Activation, NormKind

MinPrecision = Literal["int8", "int16", "float"]
"""The lowest integer precision that a layer's matmul may use, if any. Floats are always allowed."""


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm in float32. A linear kernel takes it as an argument, so that it can fuse the two."""

    kind: NormKind
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "layer":
            return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        normed = functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return normed if self.bias is None else normed + self.bias


class HeadLayout(NamedTuple):
    """The head layout of fused QKV. Query head `h` reads key/value head `h // group_size`."""

    num_heads: int
    num_kv_heads: int
    head_size: int

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


class Linear(ABC):
    """A linear layer with its activation. For SwiGLU, the gate's weight rows precede the up projection's."""

    def __call__(self, x: Tensor, *, out: Tensor, norm: Norm | None = None) -> Tensor:
        """Write `activation(linear(norm(x)))` to `out`, and return it."""
        self._run(x, norm, out, add=False)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        """Add `linear(x)` to the float32 `residual`."""
        self._run(x, None, residual, add=True)

    @abstractmethod
    def _run(self, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None: ...


class Kernels(Protocol):
    """GEMMs and attention for one device and precision."""

    name: str
    precision: str
    device: torch.device
    dtype: torch.dtype
    """The dtype of activations between two matmuls. The residual stream is always float32."""
    performance_hint: str | None
    """How to get faster kernels on this machine, shown after slow encoding."""

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        min_precision: MinPrecision = "int8",
    ) -> Linear:
        """Prepare a layer, without keeping `weight` beside a packed copy."""

    def attend(
        self,
        qkv: Tensor,
        heads: HeadLayout,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        """Write attention over [tokens, fused QKV] to `out`, and return it. `qkv` may be overwritten."""

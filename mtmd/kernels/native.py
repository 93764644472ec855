"""The C kernels in `c/`, for x86 CPUs from AVX2 on and for 64-bit ARM."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtmd.kernels import _native
from mtmd.kernels.interface import HeadLayout, Linear, MinPrecision, Norm
from mtmd.kernels.torch_kernels import TorchKernels
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import Activation

_ACTIVATIONS = (None, "swiglu", "gelu", "gelu_tanh", "quick_gelu")  # in the order of kernels.h
_PRECISIONS = "int16", "float", "int8"  # likewise; the first means an instruction set's default format

Layer = tuple[int, int, int, int, bool]


def as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _as_optional_array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor)


def allocate_aligned(size: int, allocate: Callable[..., NDArray[np.uint8]] = np.empty) -> NDArray[np.uint8]:
    memory = allocate(size + _native.ALIGNMENT, np.uint8)  # NumPy asks for huge pages, and torch does not
    start = -memory.ctypes.data % _native.ALIGNMENT
    return memory[start : start + size]


class Workspace(threading.local):
    """Per-thread scratch memory, reused across calls."""

    _memory = allocate_aligned(0)

    def reserve(self, size: int) -> NDArray[np.uint8]:
        if len(self._memory) < size:
            self._memory = allocate_aligned(size)
        return self._memory


def describe_layer(
    shape: Sequence[int], activation: Activation | None, min_precision: MinPrecision, bfloat16: bool
) -> Layer:
    """Describe a layer to the C module. `shape` is [outputs, inputs]; `bfloat16` is the weights' dtype."""
    return shape[1], shape[0], _ACTIVATIONS.index(activation), _PRECISIONS.index(min_precision), bfloat16


def pack_weights(
    isa: str,
    layer: Layer,
    packed: NDArray[np.uint8],
    weight: Tensor,
    bias: Tensor | None,
    scratch: Workspace,
    threads: int,
) -> None:
    weights = as_array((weight if layer[-1] else weight.float()).contiguous())
    memory = scratch.reserve(_native.layer_bytes(isa, layer, threads)[1])
    _native.pack(isa, layer, packed, weights, _as_optional_array(bias), memory, threads)


class NativeLinear(Linear):
    """A layer whose weights are packed for one instruction set's GEMM."""

    def __init__(
        self, isa: str, layer: Layer, weight: Tensor, bias: Tensor | None, scratch: Workspace
    ) -> None:
        self._isa, self._layer, self._scratch = isa, layer, scratch
        self._packed = allocate_aligned(_native.layer_bytes(isa, layer, 1)[0])
        pack_weights(isa, layer, self._packed, weight, bias, scratch, torch.get_num_threads())

    def _run(self, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None:
        threads = torch.get_num_threads()
        _, scratch_bytes = _native.layer_bytes(self._isa, self._layer, threads)
        _native.linear(
            self._isa,
            self._layer,
            self._packed,
            as_array(x.contiguous()),
            (as_array(norm.weight), _as_optional_array(norm.bias), norm.eps, norm.kind == "layer")
            if norm
            else (None, None, 0, False),
            as_array(out),
            add,
            self._scratch.reserve(scratch_bytes),
            threads,
        )


class NativeKernels(TorchKernels):
    """The C kernels. Unsupported shapes fall back to PyTorch's."""

    name = "native"

    def __init__(self, instruction_set: tuple[str, str], *, int8: bool = False) -> None:
        self.isa, precision = instruction_set
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        super().__init__(torch.device("cpu"), dtype, int8=int8)
        self.precision = "int8" if int8 else precision
        self._scratch = Workspace()

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        min_precision: MinPrecision = "int8",
    ) -> Linear:
        if weight.shape[1] > _native.MOST_INPUTS:
            return super().linear(weight, bias, activation, min_precision=min_precision)
        if min_precision == "int8" and self.precision != "int8":
            min_precision = "int16"
        shape = len(weight) // (2 if activation == "swiglu" else 1), weight.shape[1]
        layer = describe_layer(shape, activation, min_precision, weight.dtype == torch.bfloat16)
        return NativeLinear(self.isa, layer, weight, bias, self._scratch)

    def attend(
        self,
        qkv: Tensor,
        heads: HeadLayout,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        if heads.head_size > _native.MOST_HEAD_SIZE or heads.head_size % 4:
            return super().attend(qkv, heads, metadata, rotary, sinks, out)
        shape = len(qkv), *heads, self.precision == "int8"
        _native.attend(
            self.isa,
            shape,
            as_array(qkv),
            as_array(metadata.permutation),
            np.array(metadata.seq_lens, np.int64),
            len(qkv) if metadata.window_radius is None else metadata.window_radius,
            (as_array(rotary.cos), as_array(rotary.sin)) if rotary else (None, None),
            _as_optional_array(sinks),
            as_array(out),
            self._scratch.reserve(_native.attention_bytes(self.isa, shape)),
            torch.get_num_threads(),
        )
        return out

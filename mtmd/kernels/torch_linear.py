"""Linear layers on PyTorch's operators, in floating point and in int8."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from mtmd.devices import cpu_has
from mtmd.kernels.interface import Linear, Norm
from mtmd.kernels.reference import apply_activation
from mtmd.layers.config import Activation

_CHUNK_SIZE = 1024  # tokens; on a CPU, a chunk's temporaries stay in cache, and the allocator reuses them
_ONEDNN_ACTIVATIONS = {
    None: ("none", ""),
    "swiglu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}
HADAMARD_SIZE = 64
_DEQUANTIZE_ROWS = 512  # weight rows converted to float at a time, so that they stay in cache
_MIN_CUDA_ROWS = 17  # this and the alignment are required by CUDA's integer matmul
_CUDA_ALIGNMENT = 8


def onednn_can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this build has oneDNN's packed matmuls. They are private, and may be removed."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    operators = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    if not all(hasattr(torch.ops.mkldnn, name) for name in operators):
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class ChunkedLinear(Linear):
    """A layer that processes its input in chunks of tokens."""

    @abstractmethod
    def matmul(self, x: Tensor) -> Tensor: ...

    def _run(self, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None:
        chunk_size, write = _CHUNK_SIZE if x.is_cpu else len(x), Tensor.add_ if add else Tensor.copy_
        for source, target in zip(x.split(chunk_size), out.split(chunk_size), strict=True):
            write(target, self.matmul(norm(source) if norm else source))


class PlainLinear(ChunkedLinear):
    """A layer on PyTorch's public operators, for any device."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> None:
        self._weight, self._activation = weight, activation
        self._bias = None if bias is None else bias.to(weight)

    def matmul(self, x: Tensor) -> Tensor:
        y = functional.linear(x.to(self._weight.dtype), self._weight, self._bias)
        return apply_activation(y, self._activation)


class PackedLinear(ChunkedLinear):
    """Weights laid out once as oneDNN reads them, with the activation fused into the matmul."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> None:
        parts = 2 if activation == "swiglu" else 1
        self._dtype, self._activation = weight.dtype, _ONEDNN_ACTIVATIONS.get(activation, ("none", ""))
        self._unfused = None if activation in _ONEDNN_ACTIVATIONS else activation
        self._weights = [torch.ops.mkldnn._reorder_linear_weight(w, _CHUNK_SIZE) for w in weight.chunk(parts)]
        self._biases = [None] * parts if bias is None else bias.to(weight).chunk(parts)

    def matmul(self, x: Tensor) -> Tensor:
        linear, (name, variant) = torch.ops.mkldnn._linear_pointwise, self._activation
        x = x.to(self._dtype).contiguous()
        y: Tensor = linear(x, self._weights[0], self._biases[0], name, [], variant)
        if len(self._weights) == 2:
            y = linear.binary(x, y, self._weights[1], self._biases[1], "mul")
        return apply_activation(y, self._unfused)


def build_hadamard(device: torch.device) -> Tensor:
    """Return a Hadamard rotation, which spreads outliers. Rotating both operands preserves a matmul."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < HADAMARD_SIZE:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.div_(HADAMARD_SIZE**0.5)


def _rotate(rows: Tensor, rotation: Tensor) -> Tensor:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % HADAMARD_SIZE))
    return (padded.view(-1, HADAMARD_SIZE) @ rotation).view_as(padded)


def quantize(rows: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    rotated = _rotate(rows, rotation)
    scales = rotated.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / 127
    return rotated.div_(scales).round_().to(torch.int8), scales


class Int8Linear(ChunkedLinear):
    """int8, with one scale per token and per weight row. Without a fast int8 matmul, it uses `dtype`."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: Activation | None, dtype: torch.dtype
    ) -> None:
        self._rotation, self._activation, self._dtype = build_hadamard(weight.device), activation, dtype
        self._weight, scales = quantize(weight, self._rotation)
        self._scales = scales.T
        self._bias = torch.zeros_like(self._scales) if bias is None else bias.to(scales)

    def matmul(self, x: Tensor) -> Tensor:
        if _has_fast_int8_matmul(x, self._weight):
            rows, scales = quantize(x, self._rotation)
            sums = torch._int_mm(rows, self._weight.T).float().mul_(scales)
        else:
            rows = _rotate(x, self._rotation).to(self._dtype)
            chunks = self._weight.split(_DEQUANTIZE_ROWS if x.is_cpu else len(self._weight))
            sums = torch.cat([rows @ chunk.to(self._dtype).T for chunk in chunks], dim=1).float()
        return apply_activation(torch.addcmul(self._bias, sums, self._scales, out=sums), self._activation)


def _has_fast_int8_matmul(rows: Tensor, weight: Tensor) -> bool:
    if not hasattr(torch, "_int_mm"):
        return False
    if rows.is_cpu:  # on other CPUs, torch runs a naive loop that is 50 times slower than floats
        has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
        return cpu_has("avx512_vnni") and has_onednn
    return rows.is_cuda and len(rows) >= _MIN_CUDA_ROWS and len(weight) % _CUDA_ALIGNMENT == 0

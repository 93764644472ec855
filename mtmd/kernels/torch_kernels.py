"""The tuned kernels that need only PyTorch, and run on any of its devices."""

import torch
from torch import Tensor

from mtmd.kernels import torch_attention
from mtmd.kernels.interface import HeadLayout, Linear, MinPrecision
from mtmd.kernels.torch_linear import Int8Linear, PackedLinear, PlainLinear, onednn_can_pack
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import Activation


class TorchKernels:
    """Kernels built on PyTorch's operators. The native and Triton ones fall back on them."""

    name = "torch"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        int8: bool = False,
        private_operators: bool = True,
        performance_hint: str | None = None,
    ) -> None:
        self.device, self.dtype, self.performance_hint = device, dtype, performance_hint
        self.precision = "int8" if int8 else str(dtype).removeprefix("torch.")
        self._can_pack = private_operators and onednn_can_pack(device, dtype)
        has_flash = device.type == "cpu" and torch_attention.has_cpu_flash_attention()
        self._cpu_flash = private_operators and has_flash

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        min_precision: MinPrecision = "int8",
    ) -> Linear:
        if self.precision == min_precision == "int8":
            return Int8Linear(weight.to(self.device), bias, activation, self.dtype)
        linear_type = PackedLinear if self._can_pack else PlainLinear
        return linear_type(weight.to(self.device, self.dtype), bias, activation)

    def attend(
        self,
        qkv: Tensor,
        heads: HeadLayout,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        q, k, v = torch_attention.split_with_rope(qkv, heads, rotary)
        if metadata.window_radius is None:
            assert sinks is None, "only windowed blocks have sinks"
            torch_attention.full_attention(q, k, v, metadata, out)
        else:
            torch_attention.banded_attention((q, k, v), metadata, sinks, out, cpu_flash=self._cpu_flash)
        return out

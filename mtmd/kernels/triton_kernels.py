"""The kernels for GPUs. A block is eight launches, and none synchronises. They are not benchmarked."""

import os
from functools import cache

import torch
from torch import Tensor

from mtmd.devices import current
from mtmd.errors import brief
from mtmd.kernels import triton_attention, triton_linear
from mtmd.kernels.interface import HeadLayout, Linear, MinPrecision
from mtmd.kernels.torch_kernels import TorchKernels
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import Activation

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class TritonKernels(TorchKernels):
    """The Triton kernels. Unsupported shapes fall back to PyTorch's."""

    name = "triton"

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        min_precision: MinPrecision = "int8",
    ) -> Linear:
        dtype = torch.int8 if self.precision == min_precision == "int8" else self.dtype
        has_no_matrix_units = dtype == torch.float32 and not INTERPRETED  # cuBLAS is faster then
        if weight.shape[1] > triton_linear.MAX_INPUTS or has_no_matrix_units:
            return super().linear(weight, bias, activation, min_precision=min_precision)
        return triton_linear.TritonLinear(weight.to(self.device), bias, activation, dtype)

    def attend(
        self,
        qkv: Tensor,
        heads: HeadLayout,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        if heads.head_size > triton_attention.MAX_HEAD_SIZE or heads.head_size % 2:
            return super().attend(qkv, heads, metadata, rotary, sinks, out)
        triton_attention.attend(qkv, heads, metadata, rotary, sinks, out)
        return out


@cache
def get_launch_error(device: torch.device) -> str | None:
    """Return the error of a trial launch, if any. Triton needs a C compiler and Python's headers."""
    try:
        with current(device):
            x = torch.ones(1, 32, device=device)
            triton_linear.TritonLinear(x, None, None, torch.float32)(x, out=x.new_empty(1, 1))
    except Exception as error:  # the compiler's, the driver's and Triton's own share no base class
        return brief(error)
    return None

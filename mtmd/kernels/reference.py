"""The reference kernels: dense, float32 and readable. The fast ones are tested against them."""

from dataclasses import dataclass

import torch
from einops import einsum, rearrange, repeat
from torch import Tensor
from torch.nn import functional

from mtmd.kernels.interface import HeadLayout, Linear, MinPrecision, Norm
from mtmd.layers.attention import Rotary, apply_rope
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import Activation


def apply_activation(x: Tensor, activation: Activation | None) -> Tensor:
    if activation == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    if activation is not None:
        return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")
    return x


def build_dense_mask(metadata: AttentionMetadata) -> Tensor:
    """Return the dense mask [queries, keys], in token order."""
    positions = metadata.inverse_permutation
    sequence_ids = torch.repeat_interleave(positions.new_tensor(metadata.seq_lens))[positions]
    mask = sequence_ids[:, None] == sequence_ids
    if metadata.window_radius is not None:
        mask &= (positions[:, None] - positions).abs() <= metadata.window_radius
    return mask


@dataclass(frozen=True, eq=False)
class ReferenceLinear(Linear):
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None

    def _run(self, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None:
        y = functional.linear(norm(x) if norm else x, self.weight, self.bias)
        y = apply_activation(y, self.activation)
        out.copy_(out + y if add else y)


@dataclass(eq=False)
class ReferenceKernels:
    """Unpacked GEMMs, and attention under an N x N mask."""

    device: torch.device
    name = "reference"
    precision = "float32"
    dtype = torch.float32
    performance_hint: str | None = None

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        *,
        min_precision: MinPrecision = "int8",
    ) -> ReferenceLinear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return ReferenceLinear(weight.to(self.device, self.dtype), bias, activation)

    def attend(
        self,
        qkv: Tensor,
        heads: HeadLayout,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        split = rearrange(qkv, "n (head d) -> n head d", d=heads.head_size)
        q, k, v = split.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1)
        if rotary is not None:
            q, k = apply_rope(q, rotary), apply_rope(k, rotary)
        k, v = (repeat(x, "n head d -> n (head group) d", group=heads.group_size) for x in (k, v))
        logits = einsum(q, k, "q head d, k head d -> head q k") / heads.head_size**0.5
        logits = logits.masked_fill(~build_dense_mask(metadata), -torch.inf)
        if sinks is not None:  # one more logit, which has no value
            logits = torch.cat([logits, repeat(sinks, "head -> head q 1", q=len(q))], dim=-1)
        weights = logits.softmax(dim=-1)[..., : len(k)]
        return out.copy_(einsum(weights, v, "head q k, k head d -> q head d").flatten(1))

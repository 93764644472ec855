"""RoPE, and grouped-query attention (GQA) over packed sequences, with sliding windows and sinks.

The towers build no N x N mask, so memory is linear in the token count, in the backward pass too.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn import functional

from mtmd.layers.attention_metadata import QUERY_BLOCK, AttentionMetadata

UpdateCache = Callable[[Tensor, Tensor], Iterable[tuple[Tensor, Tensor]]]
"""Stores a batch's new keys and values in one layer's KV cache, and returns all of each sequence's."""


class Rotary(NamedTuple):
    """RoPE's [tokens, head size / 2] tables. Column `j` rotates the pair (j, j + head size / 2)."""

    cos: Tensor
    sin: Tensor


def apply_rope(x: Tensor, rotary: Rotary) -> Tensor:
    """Rotate [tokens, heads, head size]."""
    cos, sin = rotary.cos[:, None], rotary.sin[:, None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    sinks: Tensor | None = None,
    cache: UpdateCache | None = None,
) -> Tensor:
    """Attend over [tokens, heads, head size]. Keys and values may have fewer heads than queries.

    With `cache`, each sequence's queries are its last tokens, and they see its earlier tokens too.
    """
    if cache is not None:
        cached = zip(q.split(metadata.seq_lens), cache(k, v), strict=True)
        attend = causal_attention if metadata.is_causal else full_attention
        return torch.cat([attend(queries, *keys_and_values) for queries, keys_and_values in cached])
    batch_size = len(metadata.seq_lens)
    if (
        batch_size > 1
        and len(set(metadata.seq_lens)) == 1
        and metadata.window_radius is None
        and q.shape == k.shape
    ):
        # Sequences of equal length, such as padded texts, take one call instead of one each.
        q, k, v = (x[metadata.permutation].unflatten(0, (batch_size, -1)).transpose(1, 2) for x in (q, k, v))
        output = functional.scaled_dot_product_attention(q, k, v, is_causal=metadata.is_causal)
        return rearrange(output, "b head n d -> (b n) head d")[metadata.inverse_permutation]
    sequences = zip(*(x[metadata.permutation].split(metadata.seq_lens) for x in (q, k, v)), strict=True)
    if metadata.is_causal:
        outputs = [causal_attention(q, k, v) for q, k, v in sequences]
    elif metadata.window_radius is None:
        outputs = [full_attention(q, k, v) for q, k, v in sequences]
    else:
        outputs = [banded_attention(q, k, v, metadata.window_radius, sinks) for q, k, v in sequences]
    return torch.cat(outputs)[metadata.inverse_permutation]


def full_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every query sees every key. A group's heads are stacked as queries, which all back ends fuse."""
    length, heads, head_size = q.shape  # plain views, since einops would slow each decoding step
    queries = q.transpose(0, 1).reshape(1, k.shape[1], -1, head_size)
    output = functional.scaled_dot_product_attention(
        queries, k[None].transpose(1, 2), v[None].transpose(1, 2)
    )
    return output.reshape(heads, length, -1).transpose(0, 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries belong to the last keys, and each sees the keys up to its own."""
    if len(q) == 1:
        return full_attention(q, k, v)
    mask = None
    if len(q) < len(k):
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    queries, keys, values = (rearrange(x, "n head d -> 1 head n d") for x in (q, k, v))
    output = functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, enable_gqa=True
    )
    return rearrange(output, "1 head n d -> n head d")


def banded_attention(q: Tensor, k: Tensor, v: Tensor, radius: int, sinks: Tensor | None) -> Tensor:
    """Sliding-window attention: query `i` sees the keys from `i - radius` to `i + radius`.

    Each block of queries attends to the one span of keys that any of them sees.
    """
    length, kv_heads, radius = len(q), k.shape[1], min(radius, len(q) - 1)
    padding, span = -length % QUERY_BLOCK, QUERY_BLOCK + 2 * radius
    # Padding repeats the last query, so that no row of the mask is empty.
    query_index = torch.arange(length + padding, device=q.device).clamp(max=length - 1).view(-1, QUERY_BLOCK)
    key_index = torch.arange(-radius, length + padding + radius, device=q.device).unfold(0, span, QUERY_BLOCK)
    in_window = (query_index[:, :, None] - key_index[:, None]).abs() <= radius
    mask = in_window & ((key_index >= 0) & (key_index < length))[:, None]

    queries = rearrange(q[query_index], "block q (kv group) d -> block q kv group d", kv=kv_heads)
    keys, values = (x[key_index.clamp(0, length - 1)] for x in (k, v))
    logits = einsum(queries, keys, "block q kv group d, block k kv d -> block kv group q k")
    logits = (logits * q.shape[-1] ** -0.5).masked_fill(~mask[:, None, None], -torch.inf)
    if sinks is not None:  # a sink is one more logit in the softmax, which has no value
        sink = sinks.view(kv_heads, -1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sink.to(logits.dtype)], dim=-1)
    weights = logits.softmax(dim=-1)[..., :span]
    attended = einsum(weights, values, "block kv group q k, block k kv d -> block q kv group d")
    return rearrange(attended, "block q kv group d -> (block q) (kv group) d")[:length]

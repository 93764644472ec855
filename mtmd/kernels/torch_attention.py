"""Attention on PyTorch's operators, with no N x N mask and no repeated keys or values.

The query heads that share a key/value head are stacked as if they were more queries.
"""

from collections.abc import Sequence

import torch
from einops import rearrange, repeat
from torch import Tensor
from torch.nn import functional

from mtmd.kernels.interface import HeadLayout
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import QUERY_BLOCK, AttentionMetadata

_ROPE_CHUNK_TOKENS = 256
_MAX_CHUNK_QUERIES = 1024  # bounds the logits on a device that has no fused attention
# An accelerator's chunk is 21,760 MiMo patches, which is more than a batch unless one image exceeds it.
_CPU_CHUNK_PAIRS = 2**17  # query-key pairs in one chunk, per head
_ACCELERATOR_CHUNK_PAIRS = 2**22


def has_cpu_flash_attention() -> bool:
    """Return whether torch has its private CPU flash attention, which also returns the logsumexp."""
    return hasattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu")


def split_with_rope(qkv: Tensor, heads: HeadLayout, rotary: Rotary | None) -> tuple[Tensor, ...]:
    """Return views [patches, heads, head size] of the queries, keys and values, after RoPE in place."""
    split = rearrange(qkv, "n (head d) -> n head d", d=heads.head_size)
    if rotary is not None:
        chunk_size = _ROPE_CHUNK_TOKENS if qkv.is_cpu else len(qkv)
        for start in range(0, len(qkv), chunk_size):
            indices = slice(start, start + chunk_size)
            cos, sin = rotary.cos[indices, None], rotary.sin[indices, None]
            first, second = split[indices, : heads.num_heads + heads.num_kv_heads].chunk(2, dim=-1)
            rotated = (first * cos).addcmul_(second, sin, value=-1)
            second.copy_((second * cos).addcmul_(first, sin))
            first.copy_(rotated)
    return tuple(split.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1))


def full_attention(q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata, out: Tensor) -> None:
    """Attend within each sequence. Short ones of equal length, such as square windows, are batched."""
    max_queries = _MAX_CHUNK_QUERIES if q.is_cpu or q.is_mps else len(q)
    for group in metadata.sequences_by_length:
        for sequences in group.split(max(1, max_queries // group.shape[1])):
            keys, values = (rearrange(x[sequences], "b n kv d -> b kv n d").contiguous() for x in (k, v))
            for indices in sequences.split(max_queries, dim=1):
                queries = rearrange(q[indices], "b n (kv group) d -> b kv (group n) d", kv=k.shape[1])
                attended = functional.scaled_dot_product_attention(queries, keys, values)
                out[indices] = rearrange(attended, "b kv (group n) d -> b n (kv group d)", n=indices.shape[1])


def banded_attention(
    qkv: Sequence[Tensor], metadata: AttentionMetadata, sinks: Tensor | None, out: Tensor, *, cpu_flash: bool
) -> None:
    q, k, v = qkv
    radius = metadata.window_radius or 0
    kernel = _attend_flash if cpu_flash else _attend_unfused
    block, span, kv_heads = QUERY_BLOCK, QUERY_BLOCK + 2 * radius, k.shape[1]
    padding = radius, radius + -len(q) % block
    # Padding is a separate sequence, so no real query sees it, and no row of the mask is empty.
    sequence_ids = functional.pad(metadata.sequence_ids, padding, value=-1)
    permutation = functional.pad(metadata.permutation, padding)

    max_pairs = _CPU_CHUNK_PAIRS if q.is_cpu else _ACCELERATOR_CHUNK_PAIRS
    chunk_size = max(1, max_pairs // (block * span)) * block
    for start in range(0, len(q), chunk_size):
        key_range = slice(start, start + chunk_size + 2 * radius)
        tokens, ids = permutation[key_range], sequence_ids[key_range]
        inner = slice(radius, len(tokens) - radius)
        queries = rearrange(q[tokens[inner]], "(b n) (kv group) d -> b kv (group n) d", n=block, kv=kv_heads)
        keys, values = (x[tokens].unfold(0, span, block).transpose(-1, -2) for x in (k, v))
        same_sequence = ids[inner].view(-1, block, 1) == ids.unfold(0, span, block)[:, None]
        mask = metadata.band_mask & same_sequence
        mask = repeat(mask, "b n key -> b 1 (group n) key", group=q.shape[1] // kv_heads)

        attended, logsumexp = kernel(queries, keys, values, mask)
        if sinks is not None:
            sink = repeat(sinks, "(kv group) -> kv (group n)", kv=kv_heads, n=block)
            attended *= torch.sigmoid(logsumexp - sink)[..., None]
        indices = metadata.permutation[start : start + chunk_size]
        out[indices] = rearrange(attended, "b kv (group n) d -> (b n) (kv group d)", n=block)[: len(indices)]


def _attend_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
    attended, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    return attended, logsumexp


def _attend_unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    logits = (q.float() @ k.float().mT).mul_(q.shape[-1] ** -0.5).masked_fill_(~mask, -torch.inf)
    return logits.softmax(dim=-1).to(v.dtype) @ v, logits.logsumexp(dim=-1)

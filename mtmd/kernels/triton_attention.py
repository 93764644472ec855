"""Flash attention in Triton, with RoPE, GQA and sinks: two launches for any `AttentionMetadata`.

Sliding windows, square windows and packed frames differ only in the span of keys that each query sees.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtmd.kernels.interface import HeadLayout
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata

MAX_HEAD_SIZE = 128
_GATHER_BLOCK = 32
_MIN_WIDTH = 16  # of a matmul
_SHORT_SPAN = 256
_LOG2_E = 1.4426950408889634


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


LONG_TILE, SHORT_TILE, FLOAT32_TILE = Tile(128, 64, 8, 3), Tile(64, 64, 4, 2), Tile(32, 32, 4, 1)


@triton.jit(do_not_specialize=["token_count"])  # type: ignore[untyped-decorator]
def _gather(
    qkv: tl.tensor,
    permutation: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gathered: tl.tensor,
    token_count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lay the heads out as [head, permuted position, WIDTH], with RoPE applied and zero padding."""
    head, block = tl.program_id(1), tl.program_id(0)
    positions, d = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, LANES)[None, :]
    tokens = tl.load(permutation + positions, mask=positions < token_count, other=0)
    valid = (positions < token_count) & (d < SIZE // 2)
    source = qkv + (tokens * (HEADS + 2 * KV_HEADS) + head) * SIZE + d
    first = tl.load(source, mask=valid, other=0.0).to(tl.float32)
    second = tl.load(source + SIZE // 2, mask=valid, other=0.0).to(tl.float32)
    if cos is not None:  # noqa: SIM102  (the outer test is evaluated at compile time)
        if head < HEADS + KV_HEADS:
            c = tl.load(cos + tokens * (SIZE // 2) + d, mask=valid, other=0.0)
            s = tl.load(sin + tokens * (SIZE // 2) + d, mask=valid, other=0.0)
            first, second = first * c - second * s, second * c + first * s
    target = gathered + (head.to(tl.int64) * tl.num_programs(0) * BLOCK + positions) * WIDTH
    tl.store(target + d, first, mask=d < SIZE // 2)
    tl.store(target + SIZE // 2 + d, second, mask=d < WIDTH - SIZE // 2)


@triton.jit  # type: ignore[untyped-decorator]
def _online_softmax(
    state: tl.tuple,
    queries: tl.tuple,
    kv: tl.tuple,
    span: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Accumulate the keys from `start` to `stop`. With no `span`, every query sees them all."""
    row_max, row_sum, main, rest = state
    q_main, q_rest = queries
    keys, values = kv
    MAIN: tl.constexpr = main.shape[1]
    WIDTH: tl.constexpr = MAIN if q_rest is None else MAIN + rest.shape[1]
    d_main, d_rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, rest.shape[1])[None, :]
    for key in range(start, stop, KEYS):
        positions = key + tl.arange(0, KEYS)
        index = positions[:, None] * WIDTH
        logits = tl.dot(q_main, tl.load(keys + index + d_main).T, input_precision="ieee")
        if q_rest is not None:
            logits = tl.dot(q_rest, tl.load(keys + index + d_rest).T, logits, input_precision="ieee")
        if span is not None:
            mask = (positions[None, :] >= span[0][:, None]) & (positions[None, :] < span[1][:, None])
            logits = tl.where(mask, logits, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1) * scale)
        rescale, weights = tl.exp2(row_max - new_max), tl.exp2(logits * scale - new_max[:, None])
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        weights = weights.to(q_main.dtype)
        v_main = tl.load(values + index + d_main)
        main = tl.dot(weights, v_main, main * rescale[:, None], input_precision="ieee")
        if q_rest is not None:
            v_rest = tl.load(values + index + d_rest)
            rest = tl.dot(weights, v_rest, rest * rescale[:, None], input_precision="ieee")
    return row_max, row_sum, main, rest


@triton.jit(do_not_specialize=["token_count"])  # type: ignore[untyped-decorator]
def _attend(
    gathered: tl.tensor,
    permutation: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    token_count: int,
    padded: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    LOG2_E: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program is one block of queries of one head."""
    head, positions = tl.program_id(1).to(tl.int64), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    plane, scale = padded * (MAIN + REST), LOG2_E * SIZE**-0.5
    keys = gathered + (HEADS + head // (HEADS // KV_HEADS)) * plane
    kv = keys, keys + KV_HEADS * plane.to(tl.int64)
    d_main, d_rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST if REST else 16)[None, :]
    index = gathered + head * plane + positions[:, None] * (MAIN + REST)
    queries = tl.load(index + d_main), tl.load(index + d_rest) if REST else None

    # A sink is the first logit, and has no value. The maximum is finite, as a tile may be fully masked.
    row_max = tl.full([QUERIES], -1e30, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + head) * LOG2_E, tl.PropagateNan.ALL)
        row_sum += 1
    main, rest = tl.zeros([QUERIES, MAIN], tl.float32), tl.zeros([QUERIES, d_rest.shape[1]], tl.float32)

    clamped = tl.minimum(positions, token_count - 1)
    span = tl.load(spans + clamped), tl.load(spans + token_count + clamped)
    start, stop = tl.min(span[0]), tl.max(span[1])
    unmasked = tl.where(tl.max(span[0]) == start, (tl.min(span[1]) - start) // KEYS * KEYS, 0)
    state = row_max, row_sum, main, rest
    state = _online_softmax(state, queries, kv, None, start, start + unmasked, scale, KEYS)
    _, row_sum, main, rest = _online_softmax(state, queries, kv, span, start + unmasked, stop, scale, KEYS)

    target = out + (tl.load(permutation + clamped)[:, None] * HEADS + head) * SIZE
    valid, inverse_sum = (positions < token_count)[:, None], 1 / row_sum[:, None]
    tl.store(target + d_main, main * inverse_sum, mask=valid & (d_main < SIZE))
    if REST:
        tl.store(target + d_rest, rest * inverse_sum, mask=valid & (d_rest < SIZE))


def attend(
    qkv: Tensor,
    heads: HeadLayout,
    metadata: AttentionMetadata,
    rotary: Rotary | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    token_count, tile = len(qkv), _select_tile(metadata, qkv.dtype)
    main, rest = _split_head_size(heads.head_size)
    # The last block of queries, and the last tile of keys, may run past the end.
    blocks = triton.cdiv(token_count + max(tile.queries, tile.keys), _GATHER_BLOCK)
    padded, planes = blocks * _GATHER_BLOCK, heads.num_heads + 2 * heads.num_kv_heads
    gathered = qkv.new_empty(planes, padded, main + rest)
    cos, sin = rotary or (None, None)
    lanes = triton.next_power_of_2(main + rest - heads.head_size // 2)
    _gather[blocks, planes](
        qkv, metadata.permutation, cos, sin, gathered, token_count, *heads, main + rest, lanes, _GATHER_BLOCK
    )
    _attend[triton.cdiv(token_count, tile.queries), heads.num_heads](
        *(gathered, metadata.permutation, metadata.spans, sinks, out, token_count, padded),
        *(*heads, main, rest, _LOG2_E, tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _split_head_size(head_size: int) -> tuple[int, int]:
    """Split a head into powers of two, as Triton requires: 72 or 80 is faster as 64 + 16 than as 128."""
    width = max(_MIN_WIDTH, triton.next_power_of_2(head_size))
    return (width // 2, _MIN_WIDTH) if head_size <= width // 2 + _MIN_WIDTH < width else (width, 0)


def _select_tile(metadata: AttentionMetadata, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return FLOAT32_TILE
    return SHORT_TILE if metadata.max_key_count <= _SHORT_SPAN else LONG_TILE

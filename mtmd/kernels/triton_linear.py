"""Linear layers in Triton: a GEMM with its bias, activation and residual, after one launch for the norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from mtmd.kernels.interface import Linear, Norm
from mtmd.kernels.torch_linear import HADAMARD_SIZE, build_hadamard, quantize
from mtmd.layers.config import Activation

MAX_INPUTS = 32768  # a row is prepared by one program
_OUTPUT_ALIGNMENT = 128  # weights are padded to the widest tile, so that their loads need no mask
_MIN_ROTATED_SIZE = 16 * HADAMARD_SIZE  # a matmul has at least 16 rows


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# The large one fits the 99 kB of shared memory of desktop cards. At 128 x 256, registers spill.
LARGE_TILE, SMALL_TILE = Tile(128, 128, 8, 3), Tile(64, 64, 4, 3)
_MIN_LARGE_TILES = 200  # fewer would leave some of a large GPU idle


@triton.jit  # type: ignore[untyped-decorator]
def _prepare(
    x: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    rotation: tl.tensor,
    prepared: tl.tensor,
    scales: tl.tensor,
    eps: float,
    CENTRED: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Normalise one row, pad it to DEPTH, and cast it. With `rotation`, quantize it to int8."""
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    values = tl.load(x + row * INPUTS + k, mask=k < INPUTS, other=0.0).to(tl.float32)
    if norm_weight is not None:
        if CENTRED:
            values = tl.where(k < INPUTS, values - tl.sum(values) / INPUTS, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
        values *= tl.load(norm_weight + k, mask=k < INPUTS, other=0.0)
        if norm_bias is not None:
            values += tl.load(norm_bias + k, mask=k < INPUTS, other=0.0)
    if rotation is not None:
        i = tl.arange(0, 64)
        matrix = tl.load(rotation + i[:, None] * 64 + i[None, :])
        values = tl.dot(values.reshape(LANES // 64, 64), matrix).reshape(LANES)
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 127
        tl.store(scales + row, scale + 0 * tl.sum(values))  # the sum propagates a NaN, which max drops
        values = tl.floor(values / scale + 0.5)
    tl.store(prepared + row * DEPTH + k, values, mask=k < DEPTH)


@triton.jit(do_not_specialize=["token_count"])  # type: ignore[untyped-decorator]
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: int,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, k = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    clamped = tl.minimum(rows, token_count - 1)
    left, right = x + clamped[:, None] * DEPTH + k[None, :], weight + columns[None, :] * DEPTH + k[:, None]
    y = tl.zeros([ROWS, COLUMNS], tl.float32 if x_scales is None else tl.int32)
    for k0 in range(0, DEPTH, STEP):
        y = tl.dot(tl.load(left + k0), tl.load(right + k0), y, input_precision="ieee", out_dtype=y.dtype)
    if x_scales is not None:
        y = y.to(tl.float32) * tl.load(x_scales + clamped)[:, None]
        y *= tl.load(weight_scales + columns)[None, :]
    y += tl.load(bias + columns)[None, :]

    if ACTIVATION == "swiglu":
        gate, up = y.reshape(ROWS, COLUMNS // 2, 2).split()
        y = gate * tl.sigmoid(gate) * up
        columns = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    elif ACTIVATION == "gelu_tanh":
        y *= tl.sigmoid(y * (1.5957691216 + 0.0713548163 * y * y))
    elif ACTIVATION == "quick_gelu":
        y *= tl.sigmoid(1.702 * y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
    target = out + rows[:, None] * OUTPUTS + columns[None, :]
    valid = (rows[:, None] < token_count) & (columns[None, :] < OUTPUTS)
    if ADD:
        y += tl.load(target, mask=valid)
    tl.store(target, y, mask=valid)


class TritonLinear(Linear):
    """A layer on Triton's GEMM, with its activation and residual sum fused in."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: Activation | None, dtype: torch.dtype
    ) -> None:
        bias = (weight.new_zeros(len(weight)) if bias is None else bias).to(weight.device, torch.float32)
        if activation == "swiglu":  # a tile then holds each gate beside its up
            weight, bias = (rearrange(x, "(half n) ... -> (n half) ...", half=2) for x in (weight, bias))
        self._activation, self._columns = activation, len(weight)
        self._step = 128 // dtype.itemsize  # a line of shared memory
        pad_outputs, pad_inputs = -len(weight) % _OUTPUT_ALIGNMENT, -weight.shape[1] % self._step
        weight = functional.pad(weight, (0, pad_inputs, 0, pad_outputs))
        self._bias = functional.pad(bias, (0, pad_outputs))
        self._rotation = build_hadamard(weight.device) if dtype == torch.int8 else None
        self._scales: Tensor | None
        self._weight, self._scales = (
            (weight.to(dtype), None) if self._rotation is None else quantize(weight, self._rotation)
        )

    def _run(self, x: Tensor, norm: Norm | None, out: Tensor, add: bool) -> None:
        token_count, depth = x.shape[0], self._weight.shape[1]
        x, scales = self._prepare_input(x.contiguous(), norm)
        is_large = token_count * self._columns >= _MIN_LARGE_TILES * LARGE_TILE.rows * LARGE_TILE.columns
        tile = LARGE_TILE if is_large else SMALL_TILE
        _gemm[triton.cdiv(self._columns, tile.columns), triton.cdiv(token_count, tile.rows)](
            *(x, scales, self._weight, self._scales, self._bias, out, token_count),
            *(depth, out.shape[1], self._activation, add, tile.rows, tile.columns, self._step),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _prepare_input(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
        (token_count, inputs), depth, dtype = x.shape, self._weight.shape[1], self._weight.dtype
        if norm is None and (inputs, x.dtype) == (depth, dtype):
            return x, None
        prepared = x.new_empty(token_count, depth, dtype=dtype)
        lanes, scales = triton.next_power_of_2(depth), None
        if dtype == torch.int8:
            lanes, scales = max(lanes, _MIN_ROTATED_SIZE), x.new_empty(token_count, dtype=torch.float32)
        weight, bias, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
        centred = norm is not None and norm.kind == "layer"
        _prepare[(token_count,)](
            *(x, weight, bias, self._rotation, prepared, scales, eps, centred, inputs, depth, lanes),
            num_warps=4 if lanes <= 4096 else 8,
        )
        return prepared, scales

"""SAM's ViT, from ViTDet: decomposed relative position bias, and window attention in most blocks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Attend, Attention, Block, Stack
from mtmd.models.vision.stems import TableStem
from mtmd.settings import build_setting_error

_MAX_BIAS_SIZE = 2**24  # elements in one chunk


@dataclass(frozen=True, kw_only=True)
class SamStem(TableStem):
    sam_window: int
    """A window's side, in patches."""
    global_blocks: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.global_blocks, tuple) or not all(type(n) is int for n in self.global_blocks):
            raise build_setting_error("global_blocks", "a list of block indices", self.global_blocks)

    def stack(self, config: Config) -> Stack:
        blocks = SamStack(Block(config.tower.block(mode)) for mode in config.tower.modes)
        for index, block in enumerate(blocks):
            window = None if index in self.global_blocks else self.sam_window
            offsets = RelativePositionAttention(
                window, window or self.position_table, config.tower.head_size, config.preprocessing.merge_size
            )
            block.get_submodule("attn").add_module("offsets", offsets)
        return blocks


class SamStack(Stack):
    """The kernels' attention has no bias, so these blocks use their own."""

    def attend(self, metadata: AttentionMetadata, rotary: Rotary | None) -> Attend:
        return partial(_attend, metadata)


def _attend(metadata: AttentionMetadata, layer: Any, x: Tensor) -> Tensor:
    frames = zip(x.split(metadata.seq_lens), metadata.grid_widths, strict=True)
    return torch.cat([layer.offsets(layer, frame, columns) for frame, columns in frames])


class RelativePositionAttention(nn.Module):
    """One block's tables of relative positions, and the attention that reads them."""

    def __init__(self, window: int | None, side: int, head_size: int, merge_size: int) -> None:
        super().__init__()
        self.window, self.unit = window, {"dy": merge_size, "dx": merge_size}
        self.rows = nn.Parameter(torch.zeros(2 * side - 1, head_size))
        self.cols = nn.Parameter(torch.zeros(2 * side - 1, head_size))

    def forward(self, layer: Attention, x: Tensor, columns: int) -> Tensor:
        """Windows are padded with zeros before QKV, so the padding's keys and values are the biases."""
        pattern = "(row col dy dx) d -> (row dy) (col dx) d"
        grid = rearrange(x, pattern, col=columns // self.unit["dx"], **self.unit)
        height, width = (self.window, self.window) if self.window else grid.shape[:2]
        padded = functional.pad(grid, (0, 0, 0, -columns % width, 0, -len(grid) % height))
        windows = rearrange(padded, "(i y) (j x) d -> (i j y x) d", y=height, x=width)
        pattern = "(w n) head d -> (w head) n d"
        q, k, v = (rearrange(part, pattern, n=height * width) for part in layer.project_qkv(windows))
        tables = _gather_relative_positions(self.rows, height), _gather_relative_positions(self.cols, width)
        chunk_size = max(1, _MAX_BIAS_SIZE // (height * width) ** 2)
        chunks = zip(q.split(chunk_size), k.split(chunk_size), v.split(chunk_size), strict=True)
        attended = torch.cat([_attend_with_bias(*chunk, *tables) for chunk in chunks])
        pattern = "(i j head) (y x) d -> (i y) (j x) (head d)"
        output = rearrange(attended, pattern, head=layer.heads[0], j=padded.shape[1] // width, x=width)
        output = output[: len(grid), :columns]
        return rearrange(output, "(row dy) (col dx) d -> (row col dy dx) d", **self.unit)


def _gather_relative_positions(table: Tensor, side: int) -> Tensor:
    """Return [query, key, head size], from `table` interpolated to `side`."""
    resized = functional.interpolate(table.T[None], 2 * side - 1, mode="linear")[0].T
    positions = torch.arange(side, device=table.device)
    return resized[positions[:, None] - positions + side - 1]


def _attend_with_bias(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    grid = q.unflatten(1, (len(rows), len(cols)))
    row_bias = einsum(grid, rows.to(q.dtype), "b y x d, y key d -> b y x key")
    column_bias = einsum(grid, cols.to(q.dtype), "b y x d, x key d -> b y x key")
    bias = rearrange(row_bias[..., None] + column_bias[..., None, :], "b y x row col -> 1 b (y x) (row col)")
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], bias)[0]

"""Where each patch lies, and which patches are its neighbours."""

import torch
from einops import rearrange, repeat
from torch import Tensor

from mtmd.layers.attention_metadata import QUERY_BLOCK
from mtmd.types import Grid


def patch_positions(grid: Grid, merge_size: int) -> Tensor:
    """Return each patch's (row, column) in its frame, with merge units in row order: [patches, 2]."""
    cells = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.cols))
    return repeat(
        cells,
        "(row dy col dx) pair -> (frame row col dy dx) pair",
        frame=grid.frames,
        row=grid.rows // merge_size,
        dy=merge_size,
        dx=merge_size,
    )


def column_order(grid: Grid, merge_size: int) -> Tensor:
    """List the patches with each frame's merge units taken column by column."""
    return rearrange(
        torch.arange(grid.frames * grid.rows * grid.cols),
        "(frame row col patch) -> (frame col row patch)",
        frame=grid.frames,
        row=grid.rows // merge_size,
        patch=merge_size**2,
    )


def invert(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def window_radius(window: int, frame_patches: int) -> int:
    """Return the window, cut short where it is wide enough to make a needlessly large mask."""
    return min(window, max(frame_patches, QUERY_BLOCK))


def square_order(grid: Grid, merge_size: int, side: int) -> tuple[Tensor, list[int]]:
    """List one frame's patches by squares of `side` merge units, and count each square's patches."""
    row, col = (patch_positions(grid, merge_size) // (merge_size * side)).unbind(1)
    square = row * (col.max() + 1) + col
    return square.argsort(stable=True), square.bincount().tolist()

"""Frames of pixels as the patches that a tower reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from mtmd.config import Config
from mtmd.devices import upload
from mtmd.errors import MediaError
from mtmd.layers.attention_metadata import build_window_mask
from mtmd.preprocess import geometry
from mtmd.types import Grid, Layout


@dataclass(frozen=True, eq=False, repr=False)
class Patches:
    """A preprocessed item. It can be pickled, so that a data loader's workers can make it."""

    pixels: Tensor
    """Normalised float32, with merge units in row order: [patches, (colour, frame, y, x)].

    A still picture has one frame there, and a video as many as share a patch.
    """
    positions: Tensor
    """Each patch's row and column in its frame: [patches, 2]."""
    row_order: Tensor
    row_inverse: Tensor
    column_order: Tensor
    """`pixels[column_order]` has the merge units column by column, and `column_inverse` undoes that."""
    column_inverse: Tensor
    window_mask: Tensor | None
    """Which keys a block of 64 queries sees: [64, 64 + 2 * window]. None without windows."""
    layout: Layout
    _recipe: tuple[object, ...]

    @property
    def grid(self) -> Grid:
        return self.layout.grid

    def to(self, *args: Any, **options: Any) -> "Patches":
        """Move it as `Tensor.to` does. A dtype applies to the pixels alone."""
        pixels, is_async = self.pixels.to(*args, **options), options.get("non_blocking", False)
        return replace(self, pixels=pixels)._mapped(
            lambda each: each.to(pixels.device, non_blocking=is_async)
        )

    def pin_memory(self) -> "Patches":
        """A `DataLoader` with `pin_memory=True` calls this."""
        return self._mapped(lambda each: each.pin_memory())

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Patches":
        changed: Any = {name: change(each) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **changed)

    def __repr__(self) -> str:
        return f"Patches(grid={tuple(self.grid)}, tokens={self.layout.tokens})"


def cut_into_patches(frames: Tensor, layout: Layout, config: Config) -> Patches:
    """Normalise and tile [frames, height, width, 3] levels. A video's frames share patches in steps."""
    merge_size, patch_size = config.preprocessing.merge_size, config.preprocessing.patch_size
    tiled = rearrange(
        frames,
        "(step t) (row dy y) (col dx x) c -> (step row col dy dx) c (t y x)",
        step=layout.grid.frames,
        dy=merge_size,
        dx=merge_size,
        y=patch_size,
        x=patch_size,
    )
    mean, std = upload(torch.tensor(_statistics(config), dtype=torch.float32)[..., None], frames.device)
    pixels = tiled.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std).flatten(1)
    return with_geometry(pixels, layout, config)


def with_geometry(pixels: Tensor, layout: Layout, config: Config) -> Patches:
    grids, merge_size = [segment.grid for segment in layout.segments], layout.main.merge_size
    rows = torch.arange(len(pixels))
    spans = rows.split([math.prod(grid) for grid in grids])
    columns = torch.cat(
        [span[geometry.column_order(grid, merge_size)] for span, grid in zip(spans, grids, strict=True)]
    )
    window, frame_patches = config.tower.window, layout.grid.rows * layout.grid.cols
    return Patches(
        pixels=pixels,
        positions=torch.cat([geometry.patch_positions(grid, merge_size) for grid in grids]),
        row_order=rows,
        row_inverse=rows,
        column_order=columns,
        column_inverse=geometry.invert(columns),
        window_mask=None
        if window is None
        else build_window_mask(geometry.window_radius(window, frame_patches)),
        layout=layout,
        _recipe=_recipe(config),
    )


def check_made_for(patches: Patches, config: Config) -> None:
    if patches._recipe != _recipe(config):
        raise MediaError("these patches were made for another model; use this one's preprocess")


def frames_of(patches: Patches, config: Config) -> list[Patches]:
    """Return what a tower can encode apart: single frames, or the few that attend to each other."""
    layouts = patches.layout.split(config.frames_together)
    starts = accumulate((layout.patches for layout in layouts), initial=0)
    return [_part(patches, layout, start) for layout, start in zip(layouts, starts, strict=False)]


def _part(patches: Patches, layout: Layout, start: int) -> Patches:
    span = slice(start, start + layout.patches)
    return replace(
        patches,
        pixels=patches.pixels[span],
        positions=patches.positions[span],
        row_order=patches.row_order[span] - start,
        row_inverse=patches.row_inverse[span] - start,
        column_order=patches.column_order[span] - start,
        column_inverse=patches.column_inverse[span] - start,
        layout=layout,
    )


def _statistics(config: Config) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return config.preprocessing.image_mean, config.preprocessing.image_std


def _recipe(config: Config) -> tuple[object, ...]:
    # Rounded, because GGUF keeps in float32 the statistics that JSON keeps in float64.
    statistics = tuple(round(value, 5) for values in _statistics(config) for value in values)
    sizes = config.preprocessing.patch_size, config.preprocessing.merge_size, config.tower.window
    table = (config.tower.stem.table_side,) if config.head.pools else ()  # their sizes differ by it alone
    return config.family, *sizes, statistics, *table

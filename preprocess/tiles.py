"""The resize rules that cut a picture into square tiles and add an overview."""

import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.preprocess.resizing import cut_into_tiles, grid_of, levels, pillow_filter, resize, whole_layout
from mtmd.preprocess.stretch import Stretching
from mtmd.settings import build_setting_error
from mtmd.types import Layout, Size, StitchedTiles, TileGrid

_MOST_TILES_A_SIDE = 6  # the vocabulary's tile markers end at <row_6_col_6>
_MOST_TILES = 128  # the most that InternVL was tried with


@dataclass(frozen=True, kw_only=True)
class Tiled(Stretching):
    """The base of the rules with square tiles."""

    tile_size: int

    @property
    def tile(self) -> Size:
        return Size(self.tile_size, self.tile_size)

    def least_tokens(self, config: Config) -> int:
        return (self.tile_size // config.unit) ** 2

    def check(self, config: Config) -> None:
        if config.tower.stem.table_side != self.tile_size // config.preprocessing.patch_size:
            raise CheckpointError(f"tiles of {self.tile_size} pixels do not fit the table of positions")
        if self.tile_size % config.unit:
            raise CheckpointError(f"tiles of {self.tile_size} pixels are not whole units of {config.unit}")

    def tiled(self, config: Config, source: Size, rows: int, cols: int) -> Layout:
        """Lay out tiles and their overview. A single tile needs none."""
        if rows * cols == 1:
            return whole_layout(config, source, self.tile)
        size = Size(cols * self.tile_size, rows * self.tile_size)
        grid = grid_of(config, self.tile, rows * cols)
        tiles = TileGrid(grid, config.preprocessing.merge_size, size, (rows, cols))
        return Layout(config.family, source, (tiles, tiles.overview))


@dataclass(frozen=True, kw_only=True)
class Tiles(Tiled):
    """The `ResizeStrategy` of SmolVLM: image splitting, in Idefics3's words."""

    longest_edge: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        along = min(self._usual_tiles_along, _MOST_TILES_A_SIDE)
        layout = self._layout(config, source, along)
        while layout.tokens < (min_tokens or 0) and along < _MOST_TILES_A_SIDE:
            layout = self._layout(config, source, along := along + 1)
        return layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        along = max(layout.main.size) // self.tile_size
        while layout.tokens > max_tokens and along > 1:
            layout = self._layout(config, layout.source_size, along := along - 1)
        return layout

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        kernel, size = pillow_filter(config), layout.main.size
        # Two stretches in a row, because the model was trained on their rounding.
        along = self._usual_tiles_along if layout.is_video else max(size) // self.tile_size
        image = image.resize(self._scaled(layout.source_size, along), kernel).resize(size, kernel)
        return [
            cut_into_tiles(levels(image.resize(part.size, kernel)), part.tiles) for part in layout.segments
        ]

    @property
    def _usual_tiles_along(self) -> int:
        return math.ceil(self.longest_edge / self.tile_size)

    def _scaled(self, source: Size, along: int) -> Size:
        """Scale the longer side for `along` tiles, and round the other up to an even number."""
        edge = self.longest_edge if along == self._usual_tiles_along else along * self.tile_size
        short = _other_side(source, edge)
        short = max(1, short + short % 2)
        return Size(edge, short) if source.width >= source.height else Size(short, edge)

    def _layout(self, config: Config, source: Size, along: int) -> Layout:
        tile, scaled = self.tile_size, self._scaled(source, along)
        across = max(1, math.ceil(_other_side(scaled, along * tile) / tile))
        rows, cols = (across, along) if scaled.width >= scaled.height else (along, across)
        return self.tiled(config, source, rows, cols)


@dataclass(frozen=True, kw_only=True)
class NearestTiles(Tiled):
    """InternVL's rule: stretch a picture to the grid of tiles whose proportions are nearest to its own."""

    minds_turns = True
    min_tiles: int
    max_tiles: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        # In frames, of which one is the overview.
        wanted = math.ceil((min_tokens or 0) / self.least_tokens(config))
        least = min(max(self.min_tiles, wanted - 1, min(wanted, 2)), _MOST_TILES)
        return self._nearest(config, source, least, max(least, self.max_tiles))

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        tiles = max_tokens // self.least_tokens(config) - 1
        return self._nearest(config, layout.source_size, 1, max(1, tiles))

    def check(self, config: Config) -> None:
        super().check(config)
        self.check_counts()

    def check_counts(self) -> None:
        if not self.min_tiles <= self.max_tiles <= _MOST_TILES:
            raise CheckpointError(f"the limits on tiles must rise from 1 to at most {_MOST_TILES}")

    def _nearest(self, config: Config, source: Size, least: int, most: int) -> Layout:
        """Of grids that are equally near, a larger one wins if the picture has over half its pixels."""
        grids = [
            (n // cols, cols) for n in range(least, most + 1) for cols in range(1, n + 1) if n % cols == 0
        ]
        gaps = [abs(source.width / source.height - cols / rows) for rows, cols in grids]
        nearest = [grid for grid, gap in zip(grids, gaps, strict=True) if gap == min(gaps)]
        filled = [grid for grid in nearest if 2 * math.prod(source) > math.prod(grid) * self.tile_size**2]
        return self.tiled(config, source, *(filled[-1] if filled else nearest[0]))


@dataclass(frozen=True, kw_only=True)
class PaddedTiles(Tiled):
    """LLaVA-NeXT's AnyRes: fit a picture into the middle of the canvas that loses the least of it."""

    minds_turns = True
    canvases: tuple[int, ...]
    """A height and a width for each."""

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        layouts = self._best_first(config, source)
        return next((layout for layout in layouts if layout.tokens >= (min_tokens or 0)), layouts[0])

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        """The last resort is the overview alone, which is what LLaVA 1.5 sees."""
        source = layout.source_size
        fitting = (other for other in self._best_first(config, source) if other.tokens <= max_tokens)
        return next(fitting, self.tiled(config, source, 1, 1))

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        overview, canvas = resize(config, image, self.tile)[None], layout.main.size
        if not isinstance(layout.main, StitchedTiles):
            return [overview]
        size = Size(*map(min, canvas, map(math.ceil, _fitted(Size(*image.size), canvas))))
        across, down = canvas.width - size.width, canvas.height - size.height
        margins = 0, 0, across // 2, across - across // 2, down // 2, down - down // 2
        tiles = cut_into_tiles(functional.pad(resize(config, image, size), margins), layout.main.tiles)
        return [torch.cat([tiles, overview])]

    def check(self, config: Config) -> None:
        super().check(config)
        sides, tile = self.canvases, self.tile_size
        is_paired = isinstance(sides, tuple) and sides and len(sides) % 2 == 0
        if not is_paired or not all(type(side) is int and side > 0 and side % tile == 0 for side in sides):
            raise build_setting_error(
                "canvases", f"heights and widths in whole tiles of {tile} pixels", sides
            )
        if not all(1 < math.prod(size) // tile**2 <= _MOST_TILES for size in self._sizes):
            raise build_setting_error("canvases", f"of 2 to {_MOST_TILES} tiles", sides)

    @property
    def _sizes(self) -> list[Size]:
        return list(map(Size, self.canvases[1::2], self.canvases[::2]))

    def _best_first(self, config: Config, source: Size) -> list[Layout]:
        def loss(canvas: Size) -> tuple[int, int]:
            return -min(math.prod(map(int, _fitted(source, canvas))), math.prod(source)), math.prod(canvas)

        def laid_out(canvas: Size) -> Layout:
            rows, cols = canvas.height // self.tile_size, canvas.width // self.tile_size
            content = Size(*(max(1, int(round(side, 6))) for side in _fitted(source, canvas)))
            grid, merge_size = grid_of(config, self.tile, rows * cols + 1), config.preprocessing.merge_size
            tiles = StitchedTiles(grid, merge_size, canvas, (rows, cols), content, centred=True)
            return Layout(config.family, source, (tiles,))

        return [laid_out(canvas) for canvas in sorted(self._sizes, key=loss)]


def _fitted(source: Size, canvas: Size) -> list[float]:
    scale = min(room / side for room, side in zip(canvas, source, strict=True))
    return [side * scale for side in source]


def _other_side(size: Size, longer_side: int) -> int:
    aspect = size.width / size.height
    return int(longer_side / aspect if size.width >= size.height else longer_side * aspect)

"""MiniCPM-V's resize rule, from LLaVA-UHD: an overview and slices, which all keep their proportions."""

import math
from dataclasses import dataclass

from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.preprocess.resizing import grid_of, whole_layout
from mtmd.preprocess.stretch import Stretching
from mtmd.types import Layout, Overview, Size, TileGrid

_MOST_SLICES = 128


@dataclass(frozen=True, kw_only=True)
class Slices(Stretching):
    """The overview and each slice have about the area of a square of `slice_size`."""

    minds_turns = True
    slice_size: int
    max_slices: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        count = min(math.ceil(math.prod(source) / self.slice_size**2), self.max_slices)
        layout = self.sliced(config, source, count, self.max_slices)
        while layout.tokens < (min_tokens or 0) and count < _MOST_SLICES:
            layout = self.sliced(config, source, count := count + 1, max(count, self.max_slices))
        return layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        source = layout.source_size
        for count in range(math.prod(layout.main.tiles) - 1, 0, -1):
            if (layout := self.sliced(config, source, count, count)).tokens <= max_tokens:
                return layout
        return super().shrink(config, layout, max_tokens)

    def least_tokens(self, config: Config) -> int:
        return max(1, self.slice_size // config.unit) ** 2

    def check(self, config: Config) -> None:
        if self.max_slices > _MOST_SLICES:
            raise CheckpointError(f"max_slices is {self.max_slices}, and the limit is {_MOST_SLICES}")

    def sliced(self, config: Config, source: Size, count: int, most: int) -> Layout:
        """Cut a picture into `count` slices, or one more or fewer if they are nearer to squares."""
        small = self._fitted(config, *source)
        if count == 1:
            return whole_layout(config, source, small)
        counts = range(max(2, count - 1), min(most, count + 1) + 1)
        grids = [(rows, n // rows) for n in counts for rows in range(1, n + 1) if n % rows == 0]
        shape = math.log(source.width / source.height)
        rows, cols = min(grids, key=lambda grid: (abs(shape - math.log(grid[1] / grid[0])), -grid[0]))
        size = self._fitted(config, max(1, round(source.width / cols)), max(1, round(source.height / rows)))
        merge_size, whole = config.preprocessing.merge_size, Size(cols * size.width, rows * size.height)
        overview = Overview(grid_of(config, small), merge_size, small)
        slices = TileGrid(grid_of(config, size, rows * cols), merge_size, whole, (rows, cols))
        return Layout(config.family, source, (overview, slices))

    def _fitted(self, config: Config, width: int, height: int) -> Size:
        aspect = width / height
        height = int(self.slice_size / math.sqrt(aspect))
        return Size(
            *(max(1, round(side / config.unit)) * config.unit for side in (int(height * aspect), height))
        )

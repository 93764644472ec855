"""The resize rules that give an overview of its own size, with tiles before it for a large picture."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from PIL import Image
from torch import Tensor

from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.preprocess.resizing import cut_into_tiles, levels, resize, whole_layout
from mtmd.preprocess.stretch import Stretching, plan_between
from mtmd.preprocess.tiles import NearestTiles
from mtmd.types import Layout, Marks, Overview, Segment, Size

_GREY = 127, 127, 127


@dataclass(frozen=True, kw_only=True)
class TilesThenOverview(NearestTiles):
    row_ends: ClassVar[bool] = False
    keeps_overview: bool = True

    @abstractmethod
    def whole(self, config: Config, source: Size) -> Segment:
        """Size the overview, which is all that a small picture has."""

    @abstractmethod
    def is_large(self, config: Config, source: Size) -> bool: ...

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        most = self.max_tiles if self.is_large(config, source) else 1
        layout = self._nearest(config, source, min(self.min_tiles, most), most)
        for least in range(2, self.max_tiles + 1):
            if layout.tokens < (min_tokens or 0):
                layout = self._nearest(config, source, least, self.max_tiles)
        return layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        for most in range(math.prod(layout.main.tiles) - 1, 0, -1):
            if layout.tokens > max_tokens:
                layout = self._nearest(config, layout.source_size, min(2, most), most)
        return layout

    def tiled(self, config: Config, source: Size, rows: int, cols: int) -> Layout:
        whole = self.whole(config, source)
        if rows * cols == 1:
            return Layout(config.family, source, (whole,))
        tiles = replace(super().tiled(config, source, rows, cols).main, marks=Marks(row_ends=self.row_ends))
        return Layout(config.family, source, (tiles, Overview(**vars(whole)))[: 1 + self.keeps_overview])

    def check(self, config: Config) -> None:
        self.check_counts()
        if self.tile_size % config.unit:
            raise CheckpointError(f"tiles of {self.tile_size} pixels are not whole units of {config.unit}")


@dataclass(frozen=True, kw_only=True)
class TilesAndThumbnail(TilesThenOverview):
    """LFM2-VL's: the overview keeps the picture's proportions."""

    min_image_tokens: int
    max_image_tokens: int
    max_pixels_tolerance: float
    """How many times the overview's largest area a picture may have, and still get no tiles."""

    def whole(self, config: Config, source: Size) -> Segment:
        least, most = (tokens * config.unit**2 for tokens in (self.min_image_tokens, self.max_image_tokens))
        return plan_between(config, source, least, most, None).main

    def is_large(self, config: Config, source: Size) -> bool:
        sides = (
            max(config.preprocessing.patch_size, round(side / config.unit) * config.unit) for side in source
        )
        return math.prod(sides) > self.max_image_tokens * config.unit**2 * self.max_pixels_tolerance

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        layout = super().shrink(config, layout, max_tokens)
        return layout if layout.tokens <= max_tokens else Stretching.shrink(self, config, layout, max_tokens)

    def least_tokens(self, config: Config) -> int:
        return self.min_image_tokens


@dataclass(frozen=True, kw_only=True)
class TilesAndSquare(TilesThenOverview):
    """DeepSeek-OCR's: the overview lies in the middle of a grey square, and a mark follows it."""

    overview_size: int

    def whole(self, config: Config, source: Size) -> Segment:
        content = Size(*(max(1, round(side * self.overview_size / max(source))) for side in source))
        square = whole_layout(
            config, source, Size(self.overview_size, self.overview_size), content, centred=True
        )
        return replace(square.main, marks=Marks(row_ends=self.row_ends, end=True))

    def is_large(self, config: Config, source: Size) -> bool:
        return max(source) > self.tile_size

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        def drawn(part: Segment) -> Tensor:
            shown, canvas = part.content or part.size, levels(Image.new("RGB", part.size, _GREY))
            left, top = ((whole - side) // 2 for whole, side in zip(part.size, shown, strict=True))
            canvas[top : top + shown.height, left : left + shown.width] = resize(config, image, shown)
            return cut_into_tiles(canvas, part.tiles)

        return list(map(drawn, layout.segments))

    def least_tokens(self, config: Config) -> int:
        return self.whole(config, self.tile).tokens

    def check(self, config: Config) -> None:
        super().check(config)
        if self.overview_size % config.unit:
            raise CheckpointError(
                f"an overview of {self.overview_size} pixels is not whole units of {config.unit}"
            )


class RowsAndSquare(TilesAndSquare):
    """In the first version, the tiles' tokens form one grid, and a mark ends each row."""

    row_ends = True

"""The rules that keep a picture whole and stretch it to merge units, as Qwen's `smart_resize` does."""

import math
from dataclasses import dataclass, replace

from PIL import Image
from torch import Tensor

from mtmd.config import Config, ResizeStrategy
from mtmd.preprocess.resizing import cut_into_tiles, pixels_for, resize, whole_layout
from mtmd.types import Layout, Marks, Size


class Stretching(ResizeStrategy):
    """The base of the rules that stretch a picture to each segment's size. They shrink it to one frame."""

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        size = scaled_down(layout.source_size, config.unit, max_tokens * config.unit**2)
        return whole_layout(config, layout.source_size, size)

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        return [cut_into_tiles(resize(config, image, part.size), part.tiles) for part in layout.segments]


@dataclass(frozen=True, kw_only=True)
class SmartResize(Stretching):
    """The `ResizeStrategy` of Qwen and MiMo."""

    min_pixels: int
    max_pixels: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        return plan_between(config, source, self.min_pixels, self.max_pixels, min_tokens)

    def least_tokens(self, config: Config) -> int:
        return math.ceil(self.min_pixels / config.unit**2)


class StretchText(SmartResize):
    """The OCR models first enlarge a picture that is thinner than a merge unit, as a line of text may be."""

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        scale = max(1, *(config.unit / side for side in source))
        thick = Size(*(self.whole_pixels(side * scale) for side in source))
        return replace(super().plan(config, thick, min_tokens), source_size=source)

    def whole_pixels(self, side: float) -> int:
        return round(side)


class StretchWithMarks(SmartResize):
    """HunyuanOCR's tokens have a mark before them, after each row and after all. The budget counts those."""

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        return self._marked(super().plan(config, source, min_tokens))

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        units = max_tokens
        while layout.tokens > max_tokens and units:
            layout = self._marked(super().shrink(config, layout, units))
            units = layout.main.frame_tokens - 1
        return layout

    def _marked(self, layout: Layout) -> Layout:
        return layout.of(replace(layout.main, marks=Marks(start=True, row_ends=True, end=True)))


@dataclass(frozen=True, kw_only=True)
class WithinEdge(Stretching):
    """Pixtral's rule: shrink a picture to `longest_edge`, and stretch it up to whole merge units."""

    longest_edge: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        ratio = max(1, max(source) / self.longest_edge)
        size = Size(
            *(math.ceil(max(1, math.floor(side / ratio)) / config.unit) * config.unit for side in source)
        )
        if min_tokens and math.prod(size) < (wanted := pixels_for(config, min_tokens, 0)):
            size = scaled_up(source, config.unit, wanted)
        return whole_layout(config, source, size)


def plan_between(
    config: Config, source: Size, min_pixels: float, max_pixels: float, min_tokens: int | None
) -> Layout:
    """Size a picture or a step of a video between the model's own limits, but for `min_tokens`."""
    if min_tokens is None:
        return whole_layout(config, source, smart_resize(source, config.unit, min_pixels, max_pixels))
    wanted = pixels_for(config, min_tokens, max_pixels)
    size = smart_resize(source, config.unit, wanted, max_pixels)
    return whole_layout(
        config, source, scaled_up(source, config.unit, wanted) if math.prod(size) < wanted else size
    )


def smart_resize(source: Size, unit: int, min_pixels: float, max_pixels: float) -> Size:
    """Return a size in whole units whose area is within the limits. The upper limit wins."""
    size = Size(*(max(1, round(side / unit)) * unit for side in source))
    if math.prod(size) < min_pixels:
        size = scaled_up(source, unit, min_pixels)
    return scaled_down(source, unit, max_pixels) if math.prod(size) > max_pixels else size


def scaled_up(source: Size, unit: int, min_pixels: float) -> Size:
    growth = math.sqrt(min_pixels / math.prod(source))
    return Size(*(math.ceil(side * growth / unit) * unit for side in source))


def scaled_down(source: Size, unit: int, max_pixels: float) -> Size:
    shrinkage = math.sqrt(math.prod(source) / max_pixels)
    # The cap binds when the other side fell under one unit and was raised to one.
    longest = int(max_pixels // unit**2)
    return Size(*(max(1, min(longest, math.floor(side / shrinkage / unit))) * unit for side in source))

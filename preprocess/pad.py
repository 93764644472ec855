"""The resize rule that keeps a picture's shape, and pads it with black to whole merge units."""

import math
from dataclasses import dataclass

from PIL import Image
from torch import Tensor
from torch.nn import functional

from mtmd.config import Config, ResizeStrategy
from mtmd.preprocess.resizing import pixels_for, resize, whole_layout
from mtmd.preprocess.stretch import scaled_down
from mtmd.types import Layout, Size


@dataclass(frozen=True, kw_only=True)
class Pad(ResizeStrategy):
    """The model's limits are on the picture before padding, and a budget's after it."""

    max_pixels: int
    longest_edge: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        layout = self._within(config, source, self.max_pixels)
        if min_tokens and layout.tokens < min_tokens:
            scale = math.sqrt(pixels_for(config, min_tokens, self.max_pixels) / math.prod(source))
            return _layout(config, source, *(math.ceil(side * scale) for side in source))
        return layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        source, max_pixels = layout.source_size, max_tokens * config.unit**2
        if (layout.main.content or source).width <= source.width:  # it has not been enlarged
            layout = self._within(config, source, max_pixels)
        if layout.tokens <= max_tokens:
            return layout
        box = scaled_down(layout.main.size, config.unit, max_pixels)
        scale = min(room / side for room, side in zip(box, source, strict=True))
        return _layout(config, source, *(int(side * scale + 1e-6) for side in source))

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        content, (width, height) = layout.main.content or layout.main.size, layout.main.size
        margins = 0, 0, 0, width - content.width, 0, height - content.height
        return [functional.pad(resize(config, image, content), margins)[None]]

    def _within(self, config: Config, source: Size, max_pixels: int) -> Layout:
        patch_size = config.preprocessing.patch_size
        patches = math.prod(max(1, side // patch_size) for side in source)
        scale = min(1, math.sqrt(max_pixels / patch_size**2 / patches), self.longest_edge / max(source))
        return _layout(config, source, *(int(side * scale) for side in source))


def _layout(config: Config, source: Size, *sides: int) -> Layout:
    content = Size(*(max(1, side) for side in sides))
    padded = Size(*(side + -side % config.unit for side in content))
    return whole_layout(config, source, padded, content)

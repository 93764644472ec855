"""The resize rules that give every picture the same cost, or nearly."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from torch import Tensor

from mtmd.config import Config, FrameSampler, ResizeStrategy
from mtmd.errors import CheckpointError
from mtmd.media.timeline import Timeline
from mtmd.preprocess.resizing import MOST_ENLARGED_TOKENS, levels, pillow_filter, resize, whole_layout
from mtmd.preprocess.stretch import Stretching, scaled_up
from mtmd.types import Layout, Size

_LONGEST_RESIZED = 16  # times the shorter side
_LLAVA_PADDING = 122, 116, 104  # llama.cpp's, about CLIP's mean
_LEAST_SOFT_TOKENS, _MOST_SOFT_TOKENS = 70, 1120  # the sizes that Gemma 4 was trained at
_MOST_SCALE, _SCALE_STEP = 100.0, 1e-5  # NaFlex's; another search could end on another grid


@dataclass(frozen=True, kw_only=True)
class Square(ResizeStrategy):
    """SigLIP stretches a picture to a square. Pixels beyond the last whole patch go unseen."""

    side: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        return whole_layout(config, source, Size(self.side, self.side))

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        return layout

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        seen = self.side - self.side % config.unit
        return [_resized(config, image, layout.main.size)[None, :seen, :seen]]

    def least_tokens(self, config: Config) -> int:
        return (self.side // config.unit) ** 2

    def check(self, config: Config) -> None:
        table = config.tower.stem.table_side
        patches = self.side // config.unit * config.preprocessing.merge_size
        if not patches or not config.tower.stem.takes(patches):
            raise CheckpointError(f"a side of {self.side} pixels does not give the tower's {table} patches")


@dataclass(frozen=True, kw_only=True)
class CentreCrop(Square):
    """CLIP and DINOv2 scale a picture to `shortest_edge`, and cut a square from its middle.

    At 0 nothing is cut: the picture is fitted inside the square and padded, as in LLaVA 1.5's own code.
    """

    shortest_edge: int = field(metadata={"min": 0})

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        square = Size(self.side, self.side)
        if not self.shortest_edge:
            sides = np.array(source, np.float32)  # to round as llama.cpp does
            content = np.ceil(sides * (self.side / sides.max())).clip(max=self.side)
            return whole_layout(config, source, square, Size(*map(int, content)), centred=True)
        resized = Size(*(int(self.shortest_edge * side / min(source)) for side in source))
        layout = whole_layout(config, source, square)
        return layout.of(replace(layout.main, size=resized))

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        size, seen = layout.main.size, self.side - self.side % config.unit
        if content := layout.main.content:
            square = levels(Image.new("RGB", size, _LLAVA_PADDING))
            left, top = ((self.side - side) // 2 for side in content)
            square[top : top + content.height, left : left + content.width] = resize(config, image, content)
            return [square[None, :seen, :seen]]
        left, top = ((side - self.side) // 2 for side in size)
        if max(size) <= _LONGEST_RESIZED * min(size):
            return [_resized(config, image, size)[None, top : top + seen, left : left + seen]]
        # A thin strip would grow huge, so only its middle is resized. That can move a level by rounding.
        across, down = image.width / size.width, image.height / size.height
        right, bottom = min(image.width, (left + seen) * across), min(image.height, (top + seen) * down)
        middle = image.resize((seen, seen), pillow_filter(config), (left * across, top * down, right, bottom))
        return [levels(middle)[None]]

    def check(self, config: Config) -> None:
        super().check(config)
        if 0 < self.shortest_edge < self.side:
            raise CheckpointError(f"a side of {self.side} cannot be cut from one of {self.shortest_edge}")


@dataclass(frozen=True, kw_only=True)
class NaFlex(ResizeStrategy):
    """SigLIP 2's rule that keeps the proportions, at the largest scale that `max_patches` hold."""

    max_patches: int

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        if min_tokens is None:
            return _fitted(config, source, self.max_patches)
        wanted = patches = min(min_tokens, MOST_ENLARGED_TOKENS)
        while (layout := _fitted(config, source, patches)).tokens < wanted and patches < 2 * wanted:
            patches += 1 + patches // 64
        return layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        return _fitted(config, layout.source_size, max_tokens)

    def draw(self, config: Config, image: Image.Image, layout: Layout) -> list[Tensor]:
        return [_resized(config, image, layout.main.size)[None]]

    def least_tokens(self, config: Config) -> int:
        return self.max_patches


def _resized(config: Config, image: Image.Image, size: Size) -> Tensor:
    """Resize in one call of Pillow, as these models' processors do. `resize` makes two."""
    if config.preprocessing.resample == "bilinear":
        return resize(config, image, size)
    return levels(image.resize(size, pillow_filter(config)))


def _fitted(config: Config, source: Size, most_patches: int) -> Layout:
    def patches_at(scale: float) -> list[int]:
        return [max(1, math.ceil(side * scale / config.unit)) for side in source]

    fits, overflows = _SCALE_STEP / 10, _MOST_SCALE
    while overflows - fits >= _SCALE_STEP:
        middle = (fits + overflows) / 2
        fits, overflows = (
            (middle, overflows) if math.prod(patches_at(middle)) <= most_patches else (fits, middle)
        )
    return whole_layout(config, source, Size(*(count * config.unit for count in patches_at(fits))))


@dataclass(frozen=True, kw_only=True)
class Fill(Stretching):
    """Gemma 4's rule: scale a picture, up or down, to the area of `soft_tokens`, and round its sides down.

    At 0 it is llama.cpp's: a picture keeps its own size. Rounding takes none past `most_soft_tokens`.
    """

    soft_tokens: int = field(metadata={"min": 0})
    most_soft_tokens: int = _MOST_SOFT_TOKENS

    def plan(self, config: Config, source: Size, min_tokens: int | None) -> Layout:
        wanted = tokens = min(min_tokens or 0, MOST_ENLARGED_TOKENS)
        is_capped = max(wanted, self.soft_tokens) <= self.most_soft_tokens
        if is_capped and not self.soft_tokens:
            return _at_own_size(config, source, wanted or _LEAST_SOFT_TOKENS, self.most_soft_tokens)
        while (layout := filled(config, source, max(tokens, self.soft_tokens))).tokens < wanted > tokens // 4:
            tokens += 1 + tokens // 64
        is_past = is_capped and layout.tokens > self.most_soft_tokens
        return filled(config, source, self.most_soft_tokens) if is_past else layout

    def shrink(self, config: Config, layout: Layout, max_tokens: int) -> Layout:
        return filled(config, layout.source_size, max_tokens)

    def least_tokens(self, config: Config) -> int:
        return _LEAST_SOFT_TOKENS


def _at_own_size(config: Config, source: Size, least_tokens: int, most_tokens: int) -> Layout:
    unit = config.unit
    size = Size(*(max(1, (side + unit // 2) // unit) * unit for side in source))
    if math.prod(size) < least_tokens * unit**2:
        size = scaled_up(source, unit, least_tokens * unit**2)
    layout = whole_layout(config, source, size)
    fits = layout.tokens <= most_tokens and max(layout.grid) <= config.tower.stem.longest_side
    return layout if fits else filled(config, source, most_tokens)


def filled(config: Config, source: Size, tokens: int) -> Layout:
    scale = math.sqrt(tokens * config.unit**2 / math.prod(source))
    longest = min(tokens, config.tower.stem.longest_side // config.preprocessing.merge_size)
    units = (max(1, min(longest, math.floor(scale * side / config.unit))) for side in source)
    return whole_layout(config, source, Size(*(count * config.unit for count in units)))


class SpreadFrames(FrameSampler):
    """These towers were trained on pictures, so a video is a few of its frames, each sized as a picture."""

    fps, most_frames = 1.0, 8

    def choose(self, timeline: Timeline, fps: float, most: int) -> list[int]:
        return timeline.spread(timeline.count_at(fps, 1, most))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        return config.preprocessing.sizing.plan(config, source, min_tokens)

"""An item as a sequence of typed segments: a picture, an overview, tiles, a video's frames or sound."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple


class Grid(NamedTuple):
    """An item's extent in patches: transformers' `image_grid_thw`. Tiles count as frames."""

    frames: int
    rows: int
    cols: int


class Size(NamedTuple):
    """An extent in pixels, in Pillow's order."""

    width: int
    height: int


class Marks(NamedTuple):
    """Where learned tokens stand among a segment's own. With `row_ends`, its tiles form one grid."""

    start: bool = False
    row_ends: bool = False
    end: bool = False


NO_MARKS = Marks()
START, ROW_END, END = -3, -2, -1


@dataclass(frozen=True)
class Segment:
    """Frames of one size, whose tokens run by frame, row and column. Each kind is a subclass."""

    grid: Grid
    merge_size: int
    size: Size
    """What the source was resized to, with any padding."""
    tiles: tuple[int, int] = (1, 1)
    """How many frames lie down and across in `size`."""
    content: Size | None = None
    """The part of `size` that the source fills, if it was padded."""
    centred: bool = False
    """Whether the padding is on all sides, or only to the right and below."""
    marks: Marks = NO_MARKS

    @property
    def frame_shape(self) -> tuple[int, int]:
        """A frame's rows and columns of tokens."""
        return self.grid.rows // self.merge_size, self.grid.cols // self.merge_size

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of tokens that cover `size`."""
        (down, across), (rows, cols) = self.tiles, self.frame_shape
        return down * rows, across * cols

    @property
    def frame_tokens(self) -> int:
        return self.grid.rows * self.grid.cols // self.merge_size**2

    @property
    def tokens(self) -> int:
        start, row_ends, end = self.marks
        return self.grid.frames * self.frame_tokens + start + row_ends * self.shape[0] + end

    def places(self, first: int = 0) -> list[int]:
        """Return each token's index among those of the frames, counted from `first`, or its kind of mark."""
        (rows, cols), (height, width), count = self.shape, self.frame_shape, self.frame_tokens
        places = [] if self.marks.row_ends else list(range(first, first + self.grid.frames * count))
        for row in range(rows * self.marks.row_ends):
            start = first + row // height * self.tiles[1] * count + row % height * width
            places += [*(start + col // width * count + col % width for col in range(cols)), ROW_END]
        return [START] * self.marks.start + places + [END] * self.marks.end

    def first(self, frames: int) -> "Segment":
        """Return the extent of some of its frames, which are of no kind on their own."""
        return Segment(self.grid._replace(frames=frames), self.merge_size, self.size)


class WholePicture(Segment):
    """A picture in one frame."""


class Overview(Segment):
    """A tiled picture once more, in one frame."""


class TileGrid(Segment):
    """A picture's tiles, row by row."""

    @property
    def overview(self) -> Overview:
        """An overview with the size of one tile."""
        down, across = self.tiles
        size = Size(self.size.width // across, self.size.height // down)
        return Overview(self.grid._replace(frames=1), self.merge_size, size)


class StitchedTiles(TileGrid):
    """LLaVA-NeXT's padded tiles, with their overview as the last frame.

    The overview's tokens come first. The tiles' follow as one grid, without the rows and columns that show
    only padding, and with one more token after each row.
    """

    @property
    def kept(self) -> tuple[range, range]:
        """The rows and the columns of that grid."""
        (rows, cols), content = self.shape, self.content or self.size
        top = (rows - content.height * rows // self.size.height) // 2
        left = (cols - content.width * cols // self.size.width) // 2
        return range(top, rows - top), range(left, cols - left)

    @property
    def tokens(self) -> int:
        rows, cols = self.kept
        return self.frame_tokens + len(rows) * (len(cols) + 1)

    @property
    def order(self) -> list[int]:
        """Each token's index among those of the frames. The index after their last is the end of a row."""
        (rows, cols), (height, width), count = self.kept, self.frame_shape, self.frame_tokens
        end = self.grid.frames * count
        order = list(range(end - count, end))
        for row in rows:
            start = row // height * self.tiles[1] * count + row % height * width
            order += [*(start + col // width * count + col % width for col in cols), end]
        return order


@dataclass(frozen=True, kw_only=True)
class VideoFrames(Segment):
    """A video's steps. A step is one frame of the grid, made of the frames that share their patches."""

    timestamps: tuple[float, ...]
    """The second of every frame that was used."""
    duration: float
    time_step: float | None
    """How far a step moves M-RoPE's time position, if its length counts."""

    @property
    def steps(self) -> list[tuple[float, ...]]:
        """The seconds of each step's frames."""
        depth = len(self.timestamps) // self.grid.frames
        return [self.timestamps[first : first + depth] for first in range(0, len(self.timestamps), depth)]


@dataclass(frozen=True, kw_only=True)
class Sound(Segment):
    """Windows of sound that have one length. Each is a frame of the grid, with its spectra in one row."""

    rows: int
    """How many rows the tower makes of a window."""
    window_tokens: int
    seconds: float
    """The sound in a window."""

    @classmethod
    def of(cls, windows: int, spectra: int, rows: int, tokens: int, seconds: float) -> "Sound":
        return cls(Grid(windows, 1, spectra), 1, Size(1, 1), rows=rows, window_tokens=tokens, seconds=seconds)

    @property
    def frame_tokens(self) -> int:
        return self.window_tokens

    def first(self, frames: int) -> "Sound":
        return replace(self, grid=self.grid._replace(frames=frames))


@dataclass(frozen=True)
class Layout:
    """How an item is cut into tokens: all that a prompt needs, known before any pixel is read."""

    family: str
    source_size: Size
    segments: tuple[Segment, ...]
    """In the order of their patches and their tokens."""

    @property
    def main(self) -> Segment:
        """The segment that is not an overview."""
        return self.segments[-1 if isinstance(self.segments[0], Overview) else 0]

    @property
    def is_video(self) -> bool:
        return isinstance(self.main, VideoFrames)

    @property
    def sound(self) -> list[Sound]:
        """The segments of sound, which follow any others."""
        return [segment for segment in self.segments if isinstance(segment, Sound)]

    @property
    def is_sound_alone(self) -> bool:
        return isinstance(self.main, Sound)

    @property
    def grid(self) -> Grid:
        """The main segment's grid. An overview of a tile's size that follows the tiles is one more frame."""
        grids = [segment.grid for segment in self.segments[self.segments.index(self.main) :]]
        return grids[0]._replace(frames=sum(grid.frames for grid in grids if grid[1:] == grids[0][1:]))

    @property
    def patches(self) -> int:
        return sum(math.prod(segment.grid) for segment in self.segments)

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.segments)

    def of(self, *segments: Segment) -> "Layout":
        """Return the same item with these segments."""
        return replace(self, segments=segments)

    def split(self, frames: int) -> list["Layout"]:
        """Cut each segment into runs of at most so many frames."""
        return [
            self.of(segment.first(min(frames, left)))
            for segment in self.segments
            for left in range(segment.grid.frames, 0, -frames)
        ]


class MediaKey(NamedTuple):
    """Identifies one encoder's embedding of an item."""

    digest: str
    layout: Layout

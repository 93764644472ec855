"""A layout to and from its stored form, which is flat. docs/formats.md describes it."""

import math
from dataclasses import replace
from typing import Any

from mtmd.types import (
    Grid,
    Layout,
    Marks,
    Overview,
    Segment,
    Size,
    Sound,
    StitchedTiles,
    TileGrid,
    VideoFrames,
    WholePicture,
)

_LAST_POSITION = 2**24
_CENTRING_FAMILIES = "llava", "llava_next", "clip", "dinov2", "deepseek_ocr", "deepseek_ocr2"


def layout_to_json(layout: Layout) -> dict[str, Any]:
    first, main, last = layout.segments[0], layout.main, layout.segments[-1]
    rare: dict[str, Any] = {}
    if layout.sound:
        rare["sound"] = [
            (s.grid.frames, s.grid.cols, s.rows, s.window_tokens, s.seconds) for s in layout.sound
        ]
    if any(any(segment.marks) for segment in layout.segments):
        rare["marks"] = [segment.marks for segment in layout.segments]
    if isinstance(main, TileGrid) and isinstance(last, Overview) and last != main.overview:
        rare["last_overview"] = {"grid": last.grid, "content_size": last.content}
    video = main if isinstance(main, VideoFrames) else None
    return {
        "family": layout.family,
        "grid": main.grid if "last_overview" in rare else layout.grid,
        "merge_size": main.merge_size,
        "source_size": layout.source_size,
        "resized_size": main.size,
        "tiles": main.tiles if isinstance(main, TileGrid) else None,
        "content_size": main.content,
        "timestamps": video and video.timestamps,
        "duration": video and video.duration,
        "time_step": video and video.time_step,
        "overview": first.grid if isinstance(first, Overview) else None,
    } | rare


def layout_from_json(stored: dict[str, Any]) -> Layout:
    """Read a layout that a stranger may have sent. Nonsense raises ValueError, KeyError or TypeError."""
    family, (merge_size,) = str(stored["family"]), _sizes([stored["merge_size"]])
    if stored.get("sound"):
        sound = list(map(_sound, stored["sound"]))
        if stored.get("timestamps") is None:
            return Layout(family, Size(1, 1), (*sound,))
        return (video := layout_from_json(stored | {"sound": None})).of(*video.segments, *sound)
    whole = WholePicture(Grid(*_sizes(stored["grid"])), merge_size, Size(*_sizes(stored["resized_size"])))
    whole = _padded(whole, stored, family)
    segments: tuple[Segment, ...]
    match [
        key for key in ("timestamps", "tiles", "overview", "last_overview") if stored.get(key) is not None
    ]:
        case [] if whole.grid.frames == 1:
            segments = (whole,)
        case ["timestamps"]:
            segments = (_video(whole, stored),)
        case ["tiles"] if whole.content:
            segments = (
                StitchedTiles(**vars(replace(whole, tiles=_tiles(whole, stored, spare_frames=1).tiles))),
            )
        case ["tiles"] if math.prod(_sizes(stored["tiles"])) == whole.grid.frames:
            segments = (_tiles(whole, stored, spare_frames=0),)
        case ["tiles", "last_overview"] if not whole.content:
            tiles, own = _tiles(whole, stored, spare_frames=0), stored["last_overview"]
            segments = tiles, _padded(_overview(tiles, own["grid"]), own, family)
        case ["tiles"]:
            segments = (tiles := _tiles(whole, stored, spare_frames=1)), tiles.overview
        case ["tiles", "overview"] if not whole.content:
            segments = _overview(tiles := _tiles(whole, stored, spare_frames=0), stored["overview"]), tiles
        case _:
            raise ValueError("its frames are not those of a picture, of tiles or of a video")
    if stored.get("marks") is not None:
        marks = (Marks(*map(bool, each)) for each in stored["marks"])
        segments = tuple(replace(part, marks=own) for part, own in zip(segments, marks, strict=True))
    if any(side % merge_size for segment in segments for side in segment.grid[1:]):
        raise ValueError("its grid is not whole merge units")
    if not all(min(segment.size) for segment in segments):
        raise ValueError("its grid is finer than its pixels")
    return Layout(family, Size(*_sizes(stored["source_size"])), segments)


def _padded[S: Segment](whole: S, stored: dict[str, Any], family: str) -> S:
    if stored.get("content_size") is None:
        return whole
    content = Size(*_sizes(stored["content_size"]))
    if content.width > whole.size.width or content.height > whole.size.height:
        raise ValueError("its picture is larger than its padded size")
    return replace(whole, content=content, centred=family in _CENTRING_FAMILIES)


def _tiles(whole: Segment, stored: dict[str, Any], spare_frames: int) -> TileGrid:
    down, across = _sizes(stored["tiles"])
    if down * across + spare_frames != whole.grid.frames:
        raise ValueError("its tiles do not match its grid")
    return TileGrid(whole.grid._replace(frames=down * across), whole.merge_size, whole.size, (down, across))


def _overview(tiles: TileGrid, stored: list[Any]) -> Overview:
    grid, patch_size = Grid(*_sizes(stored)), tiles.overview.size.height // tiles.grid.rows
    if grid.frames != 1:
        raise ValueError("its overview has several frames")
    return Overview(grid, tiles.merge_size, Size(grid.cols * patch_size, grid.rows * patch_size))


def _sound(stored: list[Any]) -> Sound:
    windows, spectra, rows, tokens = _sizes(stored[:-1])
    return Sound.of(windows, spectra, rows, tokens, _seconds(stored[-1]))


def _video(whole: Segment, stored: dict[str, Any]) -> VideoFrames:
    timestamps = tuple(map(_seconds, stored["timestamps"]))
    time_step = None if stored.get("time_step") is None else _seconds(stored["time_step"])
    if not timestamps or len(timestamps) % whole.grid.frames:
        raise ValueError("its timestamps do not match its grid")
    if (time_step or 0) * whole.grid.frames > _LAST_POSITION:
        raise ValueError("its frames lie too far apart")
    duration = _seconds(stored["duration"])
    return VideoFrames(**vars(whole), timestamps=timestamps, duration=duration, time_step=time_step)


def _sizes(stored: list[Any]) -> tuple[int, ...]:
    if not all(type(size) is int and size > 0 for size in stored):
        raise ValueError("its layout has a size that is not a positive whole number")
    return tuple(stored)


def _seconds(value: Any) -> float:
    if not 0 <= value < 1e9:
        raise ValueError("its layout has a time that is out of range")
    return float(value)

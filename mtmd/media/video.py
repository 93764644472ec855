"""What a caller passes as a video, and the clips that need no FFmpeg."""

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence
from torch import Tensor

from mtmd.errors import Hint, MediaError
from mtmd.interruption import raise_if_cancelled
from mtmd.media.audio import Audio
from mtmd.media.decoding import NO_LIMIT, ReadOptions, open_picture, upright_rgb
from mtmd.media.failures import decoding, explaining
from mtmd.media.movie import Movie
from mtmd.media.reader import Picture, read
from mtmd.media.snapshot import snapshot
from mtmd.media.sniff import sniff
from mtmd.media.soundtrack import tracks_of
from mtmd.media.source import Source, data_url_frames, digest_of, is_source, lasting, name_of, open_source
from mtmd.media.timeline import Clip, Timeline
from mtmd.types import Size

_KNOWN = "MP4, MOV, MKV, WebM, AVI, MPEG, FLV, Ogg, ASF, GIF"
_MOST_ANIMATED_PIXELS = 5_000_000_000  # 80 seconds of 1080p at 30 frames a second
_UNSTATED_MILLISECONDS = 100  # what browsers give an animation's frame that states no duration


class Video:
    """A file to sample, or a sequence of frames that are all used.

    Args:
        source: A path, bytes or a binary file, of a video or an animated picture. Or frames: a sequence
            of pictures, an array with four dimensions, or a `data:video/jpeg` URL.
        fps: For a file, the frames to take a second; None is the model's own rate. For frames, the rate
            at which they were taken; None is one a second.
        sound: Whether a model hears its sound too. With None, a chat does if it can, and otherwise warns.
    """

    def __init__(
        self, source: Source | Iterable[Picture], *, fps: float | None = None, sound: bool | None = None
    ) -> None:
        if sound not in (None, True, False):
            raise MediaError(f"sound must be True, False or None, not {sound!r:.40}")
        if fps is not None and (not isinstance(fps, int | float | Real) or not 1e-6 <= float(fps) < math.inf):
            raise MediaError(f"fps must be a positive number, not {fps!r}")
        self.fps, self.sound, self.name = fps and float(fps), sound, name_of(source)
        self._source: Path | bytes | list[Picture]
        if isinstance(source, str) and (jpegs := data_url_frames(source)) is not None:
            source = jpegs
        if is_source(source):
            with explaining(self.name, "video"), open_source(source) as file:
                self._source = lasting(source, file)
        elif not isinstance(source, Iterable) or (
            isinstance(source, np.ndarray | Tensor) and source.ndim != 4
        ):
            raise MediaError("a video is a file, a sequence of pictures, or an array with four dimensions")
        else:
            is_lasting = isinstance(source, Sequence | np.ndarray | Tensor)
            frames: Iterable[Any] = source
            # The limit is the encoder's, which checks each frame when it reads it.
            self._source = [frame if is_lasting else snapshot(frame, NO_LIMIT, math.inf) for frame in frames]
            if not self._source:
                raise MediaError("the video has no frames")

    def __repr__(self) -> str:
        return f"Video({self.name!r}, fps={self.fps})"


def at_rate(video: Video, fps: float) -> Video:
    """Return the video with this rate, unless it has one of its own."""
    twin = copy.copy(video)
    twin.fps = video.fps or fps
    return twin


def with_sound(video: Video, sound: bool) -> Video:
    twin = copy.copy(video)
    twin.sound = sound
    return twin


def has_sound(video: Video) -> bool:
    return not isinstance(video._source, list) and "audio" in tracks_of(video._source)


def sound_of(video: Video) -> Audio:
    if isinstance(video._source, list):
        raise MediaError("a video that is a list of frames has no sound")
    audio = Audio(video._source)
    audio.name = video.name
    return audio


def open_clip(video: Video, options: ReadOptions) -> Clip:
    if isinstance(video._source, list):
        return FrameList(video._source, video.fps or 1.0, options)
    with explaining(video.name, "video"), open_source(video._source) as file:
        kind = sniff(file, video.name)
    if kind == "audio":
        raise MediaError(f"{video.name}: the file has no video track", Hint("give it as {}", "audio"))
    if kind in ("pdf", "tiff", "heif"):
        raise MediaError(f"{video.name}: this is a {kind.upper()} file, not a video")
    return (Movie if kind == "video" else Animation)(video._source, video.name, options)


class FrameList:
    """A clip of pictures that the caller has chosen."""

    def __init__(self, pictures: list[Picture], fps: float, options: ReadOptions) -> None:
        self._pictures, self._options = pictures, options
        self.timeline = Timeline(np.arange(len(pictures)) / fps, len(pictures) / fps)
        self.size = Size(*read(pictures[0], options).size)

    def frames(self, indexes: Sequence[int]) -> Iterator[Image.Image]:
        for index in indexes:
            raise_if_cancelled()
            frame = read(self._pictures[index], self._options)
            if frame.size != self.size:
                raise MediaError(
                    f"frame {index} of the video is {frame.width} x {frame.height}, "
                    f"but the first is {self.size.width} x {self.size.height}"
                )
            yield frame

    def digest(self) -> str:
        digest = hashlib.sha256()
        for frame in self.frames(range(len(self._pictures))):
            digest.update(frame.tobytes())
        return digest.hexdigest()


class Animation:
    """A GIF, WebP, PNG or AVIF file."""

    def __init__(self, source: Path | bytes, name: str, options: ReadOptions) -> None:
        self._source, self._name, self._options = source, name, options
        with self._image() as image:
            _refuse_too_much(image)
            self.size = Size(*upright_rgb(image, options).size)
            with decoding("video"):
                lengths = [_milliseconds(frame) for frame in ImageSequence.Iterator(image)]
        times = np.cumsum([0, *lengths]) / 1000
        self.timeline = Timeline(times[:-1], float(times[-1]))

    def frames(self, indexes: Sequence[int]) -> Iterator[Image.Image]:
        with self._image() as image:
            for index in indexes:
                for number in range(image.tell() + 1, index + 1):  # each is drawn over the one before
                    raise_if_cancelled()
                    with decoding("video"):
                        image.seek(number)
                yield upright_rgb(image, self._options)

    def digest(self) -> str:
        return digest_of(self._source)

    @contextmanager
    def _image(self) -> Iterator[Image.Image]:
        with explaining(self._name, "video"), open_source(self._source) as file:
            try:
                image = open_picture(file, "other", self._options)
            except MediaError as error:
                if "known format" in str(error):
                    raise MediaError(
                        f"not a video in a known format ({_KNOWN}); any other is unsupported"
                    ) from error
                raise
            yield image


def _refuse_too_much(image: Image.Image) -> None:
    """A frame of a few bytes costs as much to decode as its whole canvas."""
    with decoding("video"):
        frames = getattr(image, "n_frames", 1)
    if frames * image.width * image.height > _MOST_ANIMATED_PIXELS:
        raise MediaError(
            f"{frames:,} frames of {image.width} x {image.height} are over an animation's limit of "
            f"{_MOST_ANIMATED_PIXELS:,} pixels; convert it to MP4"
        )


def _milliseconds(frame: Image.Image) -> float:
    raise_if_cancelled()
    frame.load()  # WebP tells a frame's duration only then
    return float(frame.info.get("duration") or _UNSTATED_MILLISECONDS)

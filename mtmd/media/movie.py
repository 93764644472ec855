"""A video file as a clip, through PyAV."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mtmd.errors import MediaError
from mtmd.extras import require
from mtmd.interruption import raise_if_cancelled
from mtmd.media.decoding import ReadOptions, upright_rgb
from mtmd.media.failures import damaged, decoding, explaining, unsupported
from mtmd.media.packets import container_kind, index_frames, packets, refuse_cut_asf, refuse_if_cut_off
from mtmd.media.profiles import HDR, code_points
from mtmd.media.source import digest_of, open_source
from mtmd.media.timeline import Timeline
from mtmd.types import Size

# A playlist would make FFmpeg open other files and addresses.
_CONTAINED = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf", "protocol_whitelist": "none"}
# Bilinear, with accurate rounding and full chroma. The usual is two levels dark, which HDR's curves magnify.
_EXACT_SCALER = 0x2 | 0x40000 | 0x2000
_SEEKS_EXACTLY = ("mov", "matroska")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass over the alpha
_TURNS = {  # by the signs of the display matrix
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class Movie:
    """A video file. Opening it reads every packet's time, but decodes only the first frame."""

    def __init__(self, source: Path | bytes, name: str, options: ReadOptions) -> None:
        self._source, self._name, self._options = source, name, options
        with self._stream() as (container, stream):
            options.check((stream.codec_context.width or 1, stream.codec_context.height or 1))
            self._stamps, self._keys, last_length = index_frames(container, stream)
            tick = stream.time_base
            times = (self._stamps - self._stamps[0]) * tick.numerator / tick.denominator
            last_length = last_length * tick or (times[-1] - times[-2] if len(times) > 1 else 1)
            self.timeline = Timeline(times, round(float(times[-1] + last_length), 6))
            refuse_if_cut_off(container, stream, self.timeline)
            if container_kind(container) == "asf":
                with open_source(source) as file:
                    refuse_cut_asf(file)
        with self._stream() as (container, stream):
            if (first := next(_decoded(container, stream), None)) is None:
                raise damaged("video", "none of its frames can be decoded")
            self._turn, self._stretch = _turn_of(first), float(stream.sample_aspect_ratio or 1)
            self.size = Size(*self._upright(first).size)

    def digest(self) -> str:
        return digest_of(self._source)

    def frames(self, indexes: Sequence[int]) -> Iterator[Image.Image]:
        done = 0
        for frame in self._frames(indexes, may_seek=True):
            done += 1
            yield frame
        if done < len(indexes):
            yield from self._frames(indexes[done:], may_seek=False)

    def _frames(self, indexes: Sequence[int], *, may_seek: bool) -> Iterator[Image.Image]:
        """Yield frames until a seek misses a key frame, as it may in a stream with intra refresh."""
        with self._stream() as (container, stream):
            kind = container_kind(container)
            decoded, reached = enumerate(_decoded(container, stream)), self._stamps[0]
            for index in indexes:
                wanted = self._stamps[index]
                passed = np.searchsorted(self._keys, [reached, wanted], side="right")
                if may_seek and kind in _SEEKS_EXACTLY and passed[0] < passed[1]:  # a key frame lies between
                    container.seek(int(wanted), stream=stream)
                    landed = next(rest := _decoded(container, stream), None)
                    if landed is None or not landed.key_frame or landed.pts is None or landed.pts > wanted:
                        return
                    decoded = enumerate(chain([landed], rest))
                # AVI stores no times of display, so its frames are counted.
                found = (
                    f
                    for n, f in decoded
                    if (n >= index if kind == "avi" or f.pts is None else f.pts >= wanted)
                )
                frame, reached = next(found, None), wanted
                if frame is None or frame.is_corrupt:
                    second = self.timeline.times[index]
                    raise MediaError(f"the video is truncated or damaged at second {second:.1f}")
                yield self._upright(frame)

    def _upright(self, frame: Any) -> Image.Image:
        size = max(1, round(frame.width * self._stretch)), frame.height
        self._options.check(size)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        flags = _EXACT_SCALER if self._options.to_srgb and frame.color_trc in HDR else None
        # PyAV keeps each thread's scaler. With workers of its own, freeing it would hang a forked child.
        pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", interpolation=flags, threads=1)
        image = Image.fromarray(pixels)
        image.info = code_points(frame.color_primaries, frame.color_trc)
        image = upright_rgb(image, self._options).resize(size)
        return image if self._turn is None else image.transpose(self._turn)

    @contextmanager
    def _stream(self) -> Iterator[tuple[Any, Any]]:
        with explaining(self._name, "video"), open_source(self._source) as file:
            av = require("av", extra="video", purpose="a video", error=MediaError)
            with (
                decoding("video", av.FFmpegError),
                av.open(file, "r", container_options=_CONTAINED) as container,
            ):
                cover = av.stream.Disposition.attached_pic
                streams = [stream for stream in container.streams.video if not stream.disposition & cover]
                if not streams:
                    raise MediaError("the file has no video track")
                if streams[0].codec_context is None:
                    raise unsupported("the video's codec", "convert it to H.264")
                yield container, streams[0]


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """Decode from where the container stands."""
    import av

    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        if _ALPHA_DECODERS[decoder.name] not in av.codecs_available:
            raise unsupported(f"{decoder.name.upper()} with alpha", "it needs a PyAV that has libvpx")
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    for packet in packets(container, stream):
        raise_if_cancelled()
        yield from decoder.decode(packet)


def _turn_of(frame: Any) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d, *_ = (round(value / 65536) for value in struct.unpack("9i", bytes(matrix)))
    return _TURNS.get(tuple((value > 0) - (value < 0) for value in (a, b, c, d)))

"""JPEG files that Pillow misjudges: variants that it lacks, cut ones, and whole ones with no end marker."""

import io
import re
from collections.abc import Iterator
from itertools import product
from typing import IO, Any

import numpy as np
from PIL import Image

from mtmd.media.failures import decoding, unsupported
from mtmd.media.source import from_start

SIGNATURE = b"\xff\xd8\xff"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")  # one that ends a scan's data
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_SCAN, _END, _PROGRESSIVE = 0xDA, 0xD9, 0xC2
_PLAIN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
_OTHER_FRAMES = {
    0xC3: "lossless JPEG",
    0xF7: "JPEG-LS",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF), "hierarchical JPEG"),
    **dict.fromkeys((0xC9, 0xCA, 0xCB), "arithmetic-coded JPEG"),
}
_FILLER = bytes(range(37, 255, 3)) * 4  # any varied bytes that hold no marker


def refuse_variant(data: bytes) -> None:
    """Raise if the file is a variant of JPEG that Pillow lacks. Call it after decoding has failed."""
    for marker, body, _ in _segments(data):
        if marker in _OTHER_FRAMES:
            raise unsupported(_OTHER_FRAMES[marker])
        if marker in _PLAIN_FRAMES and body.startswith(b"\x0c"):
            raise unsupported("12-bit JPEG")
        if marker in _PLAIN_FRAMES and body[1:3] == b"\0\0" and b"\xff\xdc\0\4" in data:
            raise unsupported("JPEG with its height in a DNL marker")
        if marker in (*_PLAIN_FRAMES, _SCAN):
            return


def with_height(data: bytes, height: int) -> bytes | None:
    """Fill in the header of a file that states its height only at its end, as some scanners write."""
    for marker, body, end in _segments(data):
        if marker in _PLAIN_FRAMES and body[1:3] == b"\0\0" and 0 < height < 2**16:
            return data[: end - len(body) + 1] + height.to_bytes(2) + data[end - len(body) + 3 :]
    return None


def runs_into_zeros(file: IO[bytes]) -> bool:
    """Whether the last scan ends in zeros, as a stopped download may. They decode with no error."""
    file.seek(-8, io.SEEK_END)
    if any(file.read()):
        return False
    start = _last_scan(data := from_start(file))
    return start is not None and not _MARKER.search(data, start)


def ran_out(image: Any, file: IO[bytes]) -> bool:
    """Whether a decoded picture's data stopped early, at an end marker that was put after the cut.

    libjpeg then leaves the rest grey or blurred, and says nothing. Only such a picture is changed by filler.
    """
    segments = _segments(data := from_start(file))
    if not any(marker in _PLAIN_FRAMES for marker, _, _ in segments):
        return False
    scans = ((body[0], end) for marker, body, end in segments if marker == _SCAN and body)
    channels, start = next(scans, (0, 0))
    if image.info.get("progressive") or channels < image.layers:
        start = max((end for _, end in scans), default=start)
    elif np.abs(np.subtract(image.getpixel((-1, -1)), 128)).max() > 2:
        return False  # most files end here, and are not decoded again
    whole, filler = _scan_and_filler(data, start)
    return bool(_decoded(whole + filler, *image.decoderconfig[:1]).tobytes() != image.tobytes())


def without_end_marker(data: bytes) -> Image.Image | None:
    """Return the decoded picture if all its pixels are there, which is when filler does not change it."""
    if (start := _last_scan(data)) is None:
        return None
    whole, filler = _scan_and_filler(data, start)
    plain = _decoded(whole)
    return plain if plain.tobytes() == _decoded(whole + filler).tobytes() else None


def _scan_and_filler(data: bytes, start: int) -> tuple[bytes, bytes]:
    """Return the file up to the end of a scan's data, and filler that would pass for more of it."""
    marker = _MARKER.search(data, start)
    end = marker.start() if marker else len(data)
    end = min(end, len(data[:end].rstrip(b"\0")) + 2)  # the last bytes of true data may be zero
    restart = bytes([0xFF, 0xD0 + len(_RESTART.findall(data, start, end)) % 8])
    return data[:end].rstrip(b"\xff"), _FILLER + restart + _FILLER


def _decoded(data: bytes, shrink: int = 1) -> Image.Image:
    with decoding():
        image = Image.open(io.BytesIO(data + b"\xff\xd9"), formats=["JPEG"])
        image.draft(None, (image.width // shrink, image.height // shrink))
        image.load()
    return image


def _last_scan(data: bytes) -> int | None:
    """Return where the scan begins that completes the picture, if the file gets that far."""
    missing: set[tuple[int, int]] = set()  # of each channel, the coefficients that lack their last bit
    is_progressive = False
    for marker, body, end in _segments(data):
        if marker in _PLAIN_FRAMES:
            missing, is_progressive = set(product(body[6::3], range(64))), marker == _PROGRESSIVE
        elif marker == _SCAN and len(body) >= 6:
            first, last, bits = body[-3:] if is_progressive else (0, 63, 0)
            if bits % 16 == 0:
                missing -= set(product(body[1:-3:2], range(first, last + 1)))
            if not missing:
                return end
    return None


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield each marker with its body, and where that ends."""
    end = 0
    while (match := _MARKER.search(data, end)) and match[0][1] != _END:
        start = match.end()
        end = start + int.from_bytes(data[start : start + 2])
        yield match[0][1], data[start + 2 : end], end

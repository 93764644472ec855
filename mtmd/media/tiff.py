"""TIFF files. tifffile finds the pages, and decodes those that Pillow refuses or gets wrong."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any, cast

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from mtmd.errors import MediaError
from mtmd.extras import require
from mtmd.media.colour import in_8_bits
from mtmd.media.decoding import Deferred, ReadOptions, with_square_pixels
from mtmd.media.failures import NOT_THE_FILES_FAULT, damaged, decoding, unsupported
from mtmd.media.sniff import refuse_raw
from mtmd.media.source import from_start

_THUMBNAIL_OR_MASK = 0b101
_SENSOR_DATA = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
# None, CCITT, LZW, JPEG, Deflate, PackBits, ThunderScan, LZMA and Zstandard
_PILLOWS_COMPRESSIONS = (1, 2, 3, 4, 32771, 5, 6, 7, 8, 32946, 32773, 32809, 34925, 50000)
_MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_MOST_CHANNELS = 6

# tifffile logs what it finds odd. That stays off the terminal while we read, and only then.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_reading.get())


@contextmanager
def _reading() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        with decoding():
            yield
    finally:
        _is_reading.reset(token)


def _pages(file: IO[bytes]) -> Any:
    file.seek(0)
    # For these microscopes' files, tifffile would give frames that have no tags.
    return tifffile.TiffFile(file, name="TIFF", is_lsm=False, is_ndpi=False, is_scanimage=False).pages


def page_offsets(file: IO[bytes]) -> list[int]:
    """Return the offset of each page's directory. Thumbnails and masks are left out."""
    found, seen = [], set()
    with _reading():
        pages = _pages(file)
        for index, page in enumerate(pages):
            if page.offset in seen:  # the list may run in a circle
                break
            seen.add(page.offset)
            if index == 0 and _is_raw(page):
                refuse_raw()
            if not page.subfiletype & _THUMBNAIL_OR_MASK:
                found.append(page.offset)
        else:  # tifffile also stops, with no error, where the list points out of the file
            if not seen or _points_on(file, pages):
                raise damaged("picture", f"page {len(seen) + 1} is missing")
        return found or [pages.first.offset]


def _points_on(file: IO[bytes], pages: Any) -> bool:
    file.seek(pages.next_page_offset)
    return any(file.read(pages.parent.tiff.offsetsize))


def _is_raw(first: Any) -> bool:
    """A camera puts a preview first, and the sensor's data in a picture below it."""
    below = [] if first.is_dng or not first.subifds else [first.pages[n] for n in range(len(first.subifds))]
    return first.is_dng or any(page.photometric in _SENSOR_DATA for page in [first, *below])


class _StartingAt:
    """A TIFF file whose header names another page as its first, so that no decoder walks the list to it."""

    def __init__(self, file: IO[bytes], offset: int) -> None:
        head = from_start(file, 8)
        width = 8 if b"+" in head[2:4] else 4  # of BigTIFF's offsets, and of the header before the first
        self._file = file
        self._head = head[:width] + offset.to_bytes(width, "little" if head.startswith(b"II") else "big")

    def read(self, size: int = -1) -> bytes:
        start = self._file.tell()
        data = self._file.read(size)
        patch = self._head[start : start + len(data)]
        return patch + data[len(patch) :] if patch else data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def open_page(file: IO[bytes], offset: int, options: ReadOptions) -> Image.Image | Deferred:
    """Read a page's header, and no pixels."""
    file = cast(IO[bytes], _StartingAt(file, offset))
    with _reading():
        page = _pages(file).first
    sizes = page.imagewidth, page.imagelength, page.tilewidth, page.tilelength, page.samplesperpixel
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise damaged("picture", "its sizes are not counts")
    options.check((page.imagewidth, page.imagelength))
    if _suits_pillow(page):
        try:
            return Image.open(file, formats=["TIFF"])
        except NOT_THE_FILES_FAULT:
            raise
        except Exception:  # it lacks the layout, and has no one type of error for that
            pass
    if page.is_tiled:
        options.check((page.tilewidth, page.tilelength))
    mode = _mode_of(page)
    _require_codecs(page)
    with _reading():
        orientation, profile = page.tags.valueof("Orientation", 1), page.iccprofile
        size = with_square_pixels((page.imagewidth, page.imagelength), *page.resolution)

    def load() -> Image.Image:
        image = _decoded(page, mode).resize(size)
        image.info["icc_profile"] = profile
        image.getexif()[ExifTags.Base.Orientation] = orientation
        return image

    return Deferred(size, load, orientation)


def _suits_pillow(page: Any) -> bool:
    """Pillow needs no extra for the common compressions, but misreads some layouts in silence."""
    is_plain = page.sampleformat == SAMPLEFORMAT.UINT and page.bitspersample in (1, 2, 4, 8, 12, 16)
    if page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1:
        is_colour = page.samplesperpixel > 2 and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
        if not is_colour or (page.compression == COMPRESSION.NONE and page.photometric in _MODES):
            return False
    if page.parent.byteorder == ">" and (page.parent.is_bigtiff or not is_plain):
        return False
    return page.compression in _PILLOWS_COMPRESSIONS and (is_plain or page.bitspersample != 8)


def _decoded(page: Any, mode: str) -> Image.Image:
    """Decode a page with tifffile."""
    with _reading():
        # A damaged length would be allocated before it is found to be too long.
        if max(page.databytecounts) > page.parent.filehandle.size:
            raise damaged("picture", "its samples run past the end of the file")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples, colours = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1), len(mode)
    if mode == "P":
        with _reading():
            levels, mode = (page.colormap.T >> 8).astype(np.uint8)[samples[..., 0]], "RGB"
    else:
        levels = in_8_bits(samples[..., :colours], page.bitspersample)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        levels = 255 - levels
    if (alpha := _alpha_of(page, colours)) and mode != "CMYK":
        levels, mode = np.dstack([levels, in_8_bits(samples[..., colours], page.bitspersample)]), mode + alpha
    return Image.frombytes(mode, (page.imagewidth, page.imagelength), levels.tobytes()).convert(mode.upper())


def _alpha_of(page: Any, colours: int) -> str:
    """Return Pillow's letter for it: "a" where the colours are already multiplied by it."""
    if page.samplesperpixel == colours:
        return ""
    kind = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    return {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}.get(kind, "")


def _mode_of(page: Any) -> str:
    is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    mode = "RGB" if is_jpeg and page.photometric == PHOTOMETRIC.YCBCR else _MODES.get(page.photometric)
    if mode is None:
        raise unsupported(f"this layout of TIFF in {_name(page.photometric)} colour")
    if page.dtype is None or page.dtype.kind == "c" or not isinstance(page.bitspersample, int):
        raise unsupported(f"TIFF with {page.bitspersample}-bit {_name(page.sampleformat)} samples")
    if page.imagedepth != 1:
        raise unsupported("a TIFF of a volume")
    most = len(mode) + 1 if mode == "L" else _MOST_CHANNELS  # more greys than that are bands of a spectrum
    if not len(mode) <= page.samplesperpixel <= most:
        raise unsupported(f"TIFF with {page.samplesperpixel} channels of {_name(page.photometric)}")
    return mode


def _require_codecs(page: Any) -> None:
    compression = f"TIFF compression {_name(page.compression)}"
    is_packed = page.bitspersample not in (1, 8, 16, 32, 64)
    is_built_in = page.compression in (1, 8, 32946, 32773, 34925) and page.predictor in (1, 2)
    if isinstance(page.compression, COMPRESSION) and (is_packed or not is_built_in):
        purpose = f"this {page.bitspersample}-bit layout with {compression}"
        require("imagecodecs", extra="tiff", purpose=purpose, error=MediaError)
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise unsupported(compression)


def _name(code: Any) -> str:
    return str(getattr(code, "name", code))

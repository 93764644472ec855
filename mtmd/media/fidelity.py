"""How much of an image its file preserves: resolution, bit depth and compression."""

import math
from typing import NamedTuple

from PIL import ExifTags, Image

from mtmd.media import pdf
from mtmd.media.colour import png_layout
from mtmd.media.decoding import ReadOptions
from mtmd.media.failures import decoding
from mtmd.media.reader import Drawing, Picture, opened
from mtmd.media.source import from_start

_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF", "JPEG2000")
_VECTOR_MIN_SIDE = 2048
_VECTOR_PIXELS_PER_POINT = 2


class Fidelity(NamedTuple):
    """The properties that decide which of two duplicates preserves more."""

    pixel_count: float
    """Infinite for a vector page."""
    max_side: int
    """The longer side, in pixels, that shows all detail."""
    is_high_depth: bool = False
    """Whether a sample has more than 8 bits."""
    is_lossless: bool = False
    has_palette: bool = False
    profile_hash: int = hash(None)
    page_text_hash: int | None = None
    """None unless it is a PDF page."""


def read_fidelity(media: Picture, options: ReadOptions) -> Fidelity:
    with opened(media, options) as source:
        if isinstance(source, Drawing):
            return _read_page_fidelity(source)
        image, size = source.content, source.stored_size
        if not isinstance(image, Image.Image):  # a TIFF layout whose samples Pillow cannot hold
            return Fidelity(math.prod(size), max(size), is_high_depth=True, is_lossless=True)
        is_lossy = image.format in _LOSSY_FORMATS or "jpeg" in str(image.info.get("compression"))
        if image.format == "WEBP" and source.file:
            is_lossy = b"VP8L" not in from_start(source.file, 2**16)
        return Fidelity(
            math.prod(size),
            max(size),
            is_high_depth=_is_high_depth(image),
            is_lossless=not is_lossy,
            has_palette=image.mode == "P",
            profile_hash=hash(image.info.get("icc_profile")),
        )


def read_raw_samples(media: Picture, options: ReadOptions) -> Image.Image | None:
    """Return the stored samples if 8-bit RGB omits some: palette indexes, low bits, alpha or inks."""
    with opened(media, options) as source:
        image = None if isinstance(source, Drawing) else source.content
        if not isinstance(image, Image.Image) or image.mode in ("1", "L", "RGB"):
            return None
        with decoding():
            image.load()
        is_opaque = image.mode in ("LA", "RGBA") and image.getchannel("A").getextrema() == (255, 255)
        return None if is_opaque else image


def _is_high_depth(image: Image.Image) -> bool:
    """Pillow opens 16-bit colour in an 8-bit mode, so `image.mode` is not enough."""
    if image.mode.startswith(("I", "F")) or ";16" in (png_layout(image) or ""):
        return True
    if image.format == "PPM":
        [tile] = getattr(image, "tile", [])
        return isinstance(tile.args, tuple) and tile.args[-1] > 255
    return bool(max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (8,))) > 8)


def _read_page_fidelity(page: Drawing) -> Fidelity:
    """A page that images mostly cover has their resolution."""
    text_hash = hash(tuple(pdf.plain_text(page.document, page.index).split()))
    pixel_count, image_area = pdf.measure_images(page.document, page.index)
    page_area, max_points = math.prod(page.points), max(page.points)
    if image_area <= page_area / 2:
        max_side = max(_VECTOR_MIN_SIDE, round(max_points * _VECTOR_PIXELS_PER_POINT))
        return Fidelity(math.inf, max_side, page_text_hash=text_hash)
    max_side = math.ceil(max_points * math.sqrt(pixel_count / image_area) - 0.01)
    return Fidelity(pixel_count * min(1, page_area / image_area), max(1, max_side), page_text_hash=text_hash)

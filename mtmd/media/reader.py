"""The one reader: any picture as an upright 8-bit RGB image."""

import hashlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from PIL import Image, JpegImagePlugin
from torch import Tensor

from mtmd.errors import Hint, MediaError
from mtmd.input_warnings import warn_about_input
from mtmd.media import pdf, png, tiff
from mtmd.media.arrays import Array, open_array
from mtmd.media.decoding import (
    MAX_PIXELS,
    Deferred,
    ReadOptions,
    lies_on_its_side,
    open_picture,
    true_size,
    upright_rgb,
)
from mtmd.media.failures import decoding, explaining
from mtmd.media.pages import Page, page_places, whereabouts
from mtmd.media.sniff import Kind, sniff
from mtmd.media.source import Source, digest_of, lasting, lock_of, name_of, open_source, version_of
from mtmd.types import Size

Picture = Source | Image.Image | Array | Page

_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_PLAIN_PDF_SCALE = 2.0  # 144 dots an inch, where no token budget decides


def read_image(image: Picture, *, max_pixels: int = MAX_PIXELS, to_srgb: bool = True) -> Image.Image:
    """Return the upright 8-bit RGB picture that every encoder starts from.

    Args:
        image: A path, bytes, a data URL, a binary file, a PIL image, an array, a tensor or a page.
        max_pixels: A larger picture is refused from its header.
        to_srgb: Convert by the picture's colour profile, and tone-map HDR.
            False leaves the stored values, as other engines do.
    """
    return read(image, ReadOptions(max_pixels, to_srgb))


def is_animation(image: Image.Image) -> bool:
    with decoding():  # a GIF is read on to its second frame
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def read(picture: Picture, options: ReadOptions) -> Image.Image:
    with opened(picture, options) as found:
        return found.draw(_PLAIN_PDF_SCALE) if isinstance(found, Drawing) else found.decode()


@dataclass(frozen=True)
class Raster:
    """A picture whose header has been read."""

    content: Image.Image | Deferred
    options: ReadOptions
    file: IO[bytes] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        self.options.check(self.stored_size)

    @property
    def stored_size(self) -> Size:
        """The size before any turn, with square pixels."""
        return Size(*(self.content.size if isinstance(self.content, Deferred) else true_size(self.content)))

    @property
    def upright_size(self) -> Size:
        """The size after the turn. A PNG that may state it after its pixels is decoded for that."""
        image, size = self.content, self.stored_size
        if isinstance(image, Deferred):
            is_turned = image.orientation in (5, 6, 7, 8)
        else:
            if image.format == "PNG" and (self.file is None or png.may_turn_late(self.file)):
                with decoding():
                    image.load()
            is_turned = lies_on_its_side(image)
        return Size(size.height, size.width) if is_turned else size

    def draft(self, least: Size) -> Size | None:
        """Have a JPEG file decoded at a half, a quarter or an eighth, if that leaves `least`.

        Return the upright size that it would have had, or None for any other picture.
        """
        if self.file is None or not isinstance(self.content, JpegImagePlugin.JpegImageFile):
            return None
        full_size = self.upright_size
        self.content.draft(None, least)
        return full_size

    def decode(self) -> Image.Image:
        image = self.content.load() if isinstance(self.content, Deferred) else self.content
        rgb = upright_rgb(image, self.options, self.file)
        if self.file and is_animation(image):
            what = "it is animated, and only its first frame is used"
            warn_about_input(self.name, what, Hint("for all of it, pass it as {}", "video"))
        return rgb


@dataclass(frozen=True)
class Drawing:
    """A PDF page, which has no pixels until it is drawn."""

    document: Path | bytes
    index: int
    options: ReadOptions
    name: str

    @property
    def points(self) -> tuple[float, float]:
        return pdf.page_points(self.document, self.index)

    def draw(self, scale: float) -> Image.Image:
        width, height = self.points
        self.options.check((math.ceil(width * scale), math.ceil(height * scale)))
        return pdf.draw_page(self.document, self.index, scale, self.name)


@contextmanager
def opened(picture: Picture, options: ReadOptions) -> Iterator[Raster | Drawing]:
    """Open a picture. Whatever goes wrong in the block becomes a MediaError that names it."""
    name = name_of(picture)
    if isinstance(picture, np.ndarray | Tensor):
        with explaining(name):
            yield Raster(open_array(picture), options)
    elif isinstance(picture, Image.Image):
        with explaining(name), lock_of(picture), _borrowed(picture, options) as raster:
            yield raster
    elif isinstance(picture, Page):
        document, kind, place = whereabouts(picture)
        with explaining(name, "document"), open_source(document) as file:
            if kind == "pdf":
                yield Drawing(document, place, options, name)
            else:
                yield _raster(file, kind, place, options, name)
    else:
        with explaining(name), open_source(picture) as file:
            if (kind := sniff(file, name)) == "pdf":
                document = lasting(picture, file)
                yield Drawing(document, _only_page(page_places(document, kind)), options, name)
            elif kind == "audio":
                raise MediaError("this is sound, not a picture", Hint("give it as {}", "audio"))
            else:
                place = _only_page(tiff.page_offsets(file)) if kind == "tiff" else 0
                yield _raster(file, kind, place, options, name)


@contextmanager
def _borrowed(image: Any, options: ReadOptions) -> Iterator[Raster]:
    """Take a caller's PIL image. An unread JPEG or PNG is opened again, since the checks need its file."""
    options.check(true_size(image))
    is_unread = image.format in ("JPEG", "MPO", "PNG") and image.tile and image.fp and not image.decoderconfig
    if not is_unread or image.tell() or is_animation(image):
        yield Raster(image, options)
        return
    with open_source(image.fp) as file:
        twin = open_picture(file, "other", options)
        twin.info.clear()  # the caller may have edited the metadata
        twin.info.update(image.info)
        twin._exif = image._exif
        yield Raster(twin, options, file)


def stored_digest(media: object) -> str | None:
    """Hash a picture's file without decoding it, or return None. A page's hash holds in this process only."""
    if isinstance(media, Page):
        document, _, place = whereabouts(media)
        with explaining(media.name):
            version = (hash(document), len(document)) if isinstance(document, bytes) else version_of(document)
        return hashlib.sha256(repr((version, place)).encode()).hexdigest()
    is_stored = isinstance(media, str | os.PathLike | bytes | bytearray | memoryview | io.BytesIO)
    return digest_of(cast(Source, media)) if is_stored else None


def _raster(file: IO[bytes], kind: Kind, place: int, options: ReadOptions, name: str) -> Raster:
    content = tiff.open_page(file, place, options) if kind == "tiff" else open_picture(file, kind, options)
    return Raster(content, options, file, name)


def _only_page(indexes: Sequence[int]) -> int:
    if len(indexes) != 1:
        remedies = Hint("use {} to take them one by one", "pages"), Hint("send them as {}", "file")
        raise MediaError(f"it has {len(indexes)} pages", *remedies)
    return indexes[0]

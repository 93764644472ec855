"""PDF pages, drawn by PDFium."""

import atexit
import ctypes
import io
import math
import os
import re
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from PIL import Image

from mtmd.errors import MediaError
from mtmd.extras import require
from mtmd.input_warnings import warn_about_input
from mtmd.media import jpeg
from mtmd.media.failures import damaged, decoding, unsupported
from mtmd.media.source import version_of

_KEPT_DOCUMENTS = 2
_MOST_DRAWN = 64  # PDFium keeps what it has parsed, so a document is opened afresh after this many pages

_pdfium_lock = threading.RLock()  # PDFium serves one thread at a time, across all documents


# Opening costs more the more pages there are, so the last documents stay open, each with its count of draws.
_open: dict[Hashable, tuple[Any, int]] = {}
_features: set[int] = set()  # what PDFium has met and cannot show, which it tells only by a callback


def _close_all() -> None:
    with _pdfium_lock:
        while _open:
            _open.popitem()[1][0].close()


def _after_fork_in_child() -> None:
    _close_all()  # its files share their position with the parent's
    _pdfium_lock.release()


if hasattr(os, "register_at_fork"):  # a child would never get a lock that another thread held
    os.register_at_fork(
        before=_pdfium_lock.acquire, after_in_parent=_pdfium_lock.release, after_in_child=_after_fork_in_child
    )


@cache
def _pdfium() -> ModuleType:
    pdfium = require("pypdfium2", extra="pdf", purpose="a PDF", error=MediaError)
    atexit.register(_close_all)  # before pypdfium2's own handler, which complains of what is open
    if pdfium.PdfUnspHandler.SINGLETON is None:  # a process has only one
        pdfium.PdfUnspHandler().setup(add_default=False)
    pdfium.PdfUnspHandler.SINGLETON.handlers["mtmd"] = _features.add
    return pdfium


@contextmanager
def _document(source: Path | bytes, *, draws: bool = False) -> Iterator[Any]:
    version = version_of(source)
    with _pdfium_lock, decoding("document", _pdfium().PdfiumError):
        document, drawn = _open.pop(version) if version in _open else (_opened(source), 0)
        try:
            yield document
        finally:
            if drawn + draws >= _MOST_DRAWN:
                document.close()
            else:
                _open[version] = document, drawn + draws
            if len(_open) > _KEPT_DOCUMENTS:
                _open.pop(next(iter(_open)))[0].close()


@contextmanager
def _open_page(source: Path | bytes, index: int, *, draws: bool = False) -> Iterator[Any]:
    with _document(source, draws=draws) as document, closing(document[index]) as page:
        yield page


def _opened(source: Path | bytes) -> Any:
    """Open a document. A portfolio's own page is only a cover, so its files' pages are appended."""
    document, is_portfolio = _loaded(source)
    for index in range(document.count_attachments() if is_portfolio else 0):
        if not _appended(attachment := document.get_attachment(index), document):
            name = attachment.get_name()
            document.close()  # here, under the lock, and not whenever it is collected
            raise unsupported(f"a PDF portfolio that holds {name!r}", "extract its files")
    # A page that was split from a form keeps its fields, but pypdfium2 would find no form to draw.
    if document.get_formtype() == _pdfium().raw.FORMTYPE_NONE:
        document.get_formtype = lambda: _pdfium().raw.FORMTYPE_ACRO_FORM
    document.init_forms()
    return document


def _appended(attachment: Any, document: Any) -> bool:
    with suppress(MediaError, _pdfium().PdfiumError):
        member, is_portfolio = _loaded(bytes(attachment.get_data()))
        with closing(member):
            document.import_pages(member)
        return not is_portfolio
    return False


def _loaded(source: Path | bytes) -> tuple[Any, bool]:
    """Return a document, and whether it is a portfolio."""
    pdfium = _pdfium()
    _features.clear()
    try:
        document = pdfium.PdfDocument(source)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise MediaError("the PDF needs a password; save a copy without one") from error
        if error.err_code == pdfium.raw.FPDF_ERR_SECURITY:
            raise unsupported("this PDF's kind of encryption", "save a copy without it") from error
        raise
    if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL and len(document) == 1:
        document.close()
        raise unsupported("a dynamic XFA form, whose page is only a stand-in,", "print it to PDF in Acrobat")
    return document, pdfium.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _features


def page_count(source: Path | bytes) -> int:
    with _document(source) as document:
        return len(document)


def page_points(source: Path | bytes, index: int) -> tuple[float, float]:
    """Return a page's upright width and height, in 72nds of an inch."""
    with _document(source) as document:
        width, height = document.get_page_size(index)
    return width, height


def measure_images(source: Path | bytes, index: int) -> tuple[int, float]:
    """Return the total pixel count of a page's images, and their total area in square points."""

    def compute_area(page_object: Any) -> float:
        matrix = page_object.get_matrix()
        area: float = abs(matrix.a * matrix.d - matrix.b * matrix.c)
        return area * compute_area(page_object.container) if page_object.container else area

    with _open_page(source, index, draws=True) as page:
        images = list(page.get_objects([_pdfium().raw.FPDF_PAGEOBJ_IMAGE]))
        return sum(math.prod(image.get_px_size()) for image in images), sum(map(compute_area, images))


class OwnText(NamedTuple):
    """What a page holds as text."""

    text: str = ""
    """Words that a line's end broke are whole again."""
    turns: tuple[int, ...] = ()
    """For each visible letter, the quarter turns to the left that would make it upright."""


def text_layer(source: Path | bytes, index: int) -> OwnText:
    with _open_page(source, index) as page, closing(page.get_textpage()) as text:
        angles = (_pdfium().raw.FPDFText_GetCharAngle(text, place) for place, _, _ in _visible_letters(text))
        rotation = page.get_rotation()
        turns = tuple(round((math.degrees(angle) + rotation) / 90) % 4 for angle in angles)
        return OwnText(_joined(text), turns)


def plain_text(source: Path | bytes, index: int) -> str:
    """Return `text_layer`'s text alone, which is much quicker."""
    with _open_page(source, index, draws=True) as page, closing(page.get_textpage()) as text:
        return _joined(text)


def _joined(text: Any) -> str:
    return re.sub("[\x02\ufffe]", "", text.get_text_range())


def _visible_letters(text: Any, least_code: int = 0) -> Iterator[tuple[int, int, Any]]:
    """Yield each one's place, its code point and its run of text."""
    raw = _pdfium().raw
    for place in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, place)
        if least_code <= code <= sys.maxunicode and chr(code).isalnum():
            run = raw.FPDFText_GetTextObject(text, place)
            if run and raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                yield place, code, run


def draw_page(source: Path | bytes, index: int, scale: float, name: str) -> Image.Image:
    with _open_page(source, index, draws=True) as page:
        image = _rendered(page, scale)
        if broken := _broken_pictures(page, image):
            for picture in broken:
                if mended := jpeg.with_height(bytes(picture.get_data(True)), picture.get_px_size()[1]):
                    picture.load_jpeg(io.BytesIO(mended), pages=[page], inline=True)
            broken = _broken_pictures(page, image := _rendered(page, scale))
        fonts = ", ".join(_missing_fonts(page))
    if broken and image.getcolors(1):
        raise damaged("page", "it shows only a picture, which cannot be decoded")
    if broken:
        warn_about_input(name, "a picture on the page cannot be decoded, and is not drawn")
    if fonts:
        advice = "install a font for that script, or embed it"
        warn_about_input(name, f"text in the font {fonts} is not drawn; {advice}")
    return image


def _rendered(page: Any, scale: float) -> Image.Image:
    with closing(page.render(scale=scale)) as bitmap:
        image: Image.Image = bitmap.to_pil().convert("RGB")
    return image


def _broken_pictures(page: Any, drawn: Image.Image) -> list[Any]:
    """List the pictures that PDFium left out. It decodes a JPEG 2000 to tell, so that is guessed."""

    def seems_whole(picture: Any) -> bool:
        is_jpx = picture.get_filters() == ["JPXDecode"]
        return is_jpx and not drawn.getcolors(1) and b"\xff\xd9" in bytes(picture.get_data())[-8:]

    pictures = page.get_objects([_pdfium().raw.FPDF_PAGEOBJ_IMAGE])
    return [one for one in pictures if not seems_whole(one) and not one.get_metadata().bits_per_pixel]


def _missing_fonts(page: Any) -> list[str]:
    """Name the fonts that are not embedded, and whose stand-in lacks a character that the page shows."""
    raw = _pdfium().raw
    missing = set()
    with closing(page.get_textpage()) as text:
        for _, code, run in _visible_letters(text, least_code=0x80):  # PDFium has its own Latin fonts
            font = raw.FPDFTextObj_GetFont(run)
            if not raw.FPDFFont_GetIsEmbedded(font) and not raw.FPDFFont_GetGlyphPath(font, code, 1):
                name = ctypes.create_string_buffer(256)
                raw.FPDFFont_GetBaseFontName(font, name, len(name))
                missing.add(name.value.decode(errors="replace"))
    return sorted(missing)

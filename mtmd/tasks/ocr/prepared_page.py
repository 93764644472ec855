"""Page preparation for OCR: rendering, resizing, rotation and text layer extraction."""

import math
import statistics
import warnings
from dataclasses import dataclass

from PIL import Image, ImageOps

from mtmd.media import pdf
from mtmd.media.decoding import ReadOptions
from mtmd.media.reader import Drawing, Picture, opened
from mtmd.tasks.ocr.page_analyzer import PageAnalyzer

_MIN_DIGITAL_RATIO = 0.005  # of text layer letters to `max_letters`; a scan's stamp or page number is lower


@dataclass(frozen=True)
class PreparedPage:
    image: Image.Image
    is_blank: bool
    text_layer: str
    min_letters: int
    """The number of visible letters in the text layer."""
    max_letters: int
    warnings: tuple[str, ...]


def prepare_page(page: Picture, options: ReadOptions, side: int, *, upright: bool) -> PreparedPage:
    """Render a PDF page with a longer side of `side` pixels, or limit an image's area to `side` squared."""
    recorder = warnings.catch_warnings(record=True, action="always", category=UserWarning)
    with recorder as recorded, opened(page, options) as source:
        image = source.draw(side / max(source.points)) if isinstance(source, Drawing) else source.decode()
        layer = pdf.text_layer(source.document, source.index) if isinstance(source, Drawing) else None
    text, letter_turns = layer or pdf.OwnText()
    if (scale := side / math.sqrt(math.prod(image.size))) < 1:
        image = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
    analyzer, min_letters = PageAnalyzer(image), len(letter_turns)
    is_blank = not min_letters and analyzer.is_blank()
    max_letters = max(analyzer.estimate_max_letters(), len(text))
    if upright and not is_blank:
        is_digital = min_letters > _MIN_DIGITAL_RATIO * max_letters
        turns = statistics.mode(letter_turns) if is_digital else analyzer.detect_quarter_turns()
        image = image.rotate(90 * turns, expand=True)
    messages = tuple(str(warning.message) for warning in recorded if "PIL" not in warning.filename)
    return PreparedPage(image, is_blank, text, min_letters, max_letters, messages)


def add_border(image: Image.Image, border: float, max_side_ratio: float) -> Image.Image:
    """Add a white border, and squeeze the shorter side to at most `max_side_ratio` of the longer."""
    image = ImageOps.expand(image, round(border * max(image.size)), "white")
    max_side = max(1, math.floor(max_side_ratio * max(image.size)))
    width, height = image.size
    return image.resize((min(width, max_side), height) if width <= height else (width, min(height, max_side)))

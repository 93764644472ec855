"""A search's hits as one picture."""

from contextlib import suppress
from functools import cache

from PIL import Image, ImageDraw, ImageFont, ImageOps

from mtmd.cli.plot import save_plot
from mtmd.cli.running import note, one_line
from mtmd.errors import MediaError
from mtmd.index.hits import Hit
from mtmd.media.opener import Opener
from mtmd.media.previews import preview

_COLUMNS, _MOST_SHOWN = 5, 100
_WIDTH, _HEIGHT, _MARGIN, _LINE = 220, 165, 12, 22
_FONTS = (  # Pillow's own has little but ASCII
    "DejaVuSans.ttf",
    "LiberationSans-Regular.ttf",
    "NotoSans-Regular.ttf",
    "NotoSansCJK-Regular.ttc",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
)
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_hits(groups: list[list[Hit]], title: str, opener: Opener, path: str, query: str | None) -> None:
    """Each group starts a row. `query` is the file that was searched by."""
    rows = [hits[start : start + _COLUMNS] for hits in groups for start in range(0, len(hits), _COLUMNS)]
    if len(rows) > (most := _MOST_SHOWN // _COLUMNS):
        note(f"warning: {path} shows the first {most} rows of {len(rows)}")
        rows = rows[:most]
    across, down, top = _WIDTH + _MARGIN, _HEIGHT + _LINE + _MARGIN, _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (_MARGIN + across * max([2, *map(len, rows)]), top + down * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    _write(pen, (_MARGIN, _MARGIN), "", title, sheet.width - 2 * _MARGIN, size=18)
    read = [query] if query else []
    for row, hits in enumerate(rows):
        for column, hit in enumerate(hits):
            left, upper = _MARGIN + column * across, top + row * down
            read.append(hit.path)
            sheet.paste(_thumbnail(hit, opener), (left, upper))
            _write(pen, (left, upper + _HEIGHT + 4), f"{hit.score:.3f}  ", hit.name, _WIDTH, size=13)
    save_plot(sheet, path, reads=read)


def _thumbnail(hit: Hit, opener: Opener) -> Image.Image:
    try:
        picture = preview(opener.one(hit.place), opener.options, 2 * _WIDTH, hit.seconds)
    except MediaError as error:
        note(f"warning: not drawn: {error}")
        return Image.new("RGB", (_WIDTH, _HEIGHT), "gray")
    # A thin strip would have no pixels left.
    longest = max(picture.size)
    picture = picture.resize((max(picture.width, longest // 100), max(picture.height, longest // 100)))
    return ImageOps.pad(picture, (_WIDTH, _HEIGHT), color="whitesmoke")


def _write(
    pen: ImageDraw.ImageDraw, at: tuple[int, int], label: str, text: str, room: int, *, size: int
) -> None:
    """A long text loses its start, since a path's end says most."""
    font, text = _legible(one_line(text)[-200:], size)
    while pen.textlength(label + text, font) > room and len(text) > 4:
        text = f"...{text[4:]}"
    pen.text(at, label + text, "black", font)


def _legible(text: str, size: int) -> tuple[Font, str]:
    """Choose the font that has most of a text's letters, and spell out the code of any that it lacks."""

    def spelled(font: Font) -> str:
        def shape(letter: str) -> bytes:
            return bytes(font.getmask(letter))

        missing = {
            letter for letter in set(text) if not letter.isascii() and shape(letter) == shape("\uffff")
        }
        return "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text)

    font = min(_fonts(size), key=lambda font: len(spelled(font)))
    return font, spelled(font)


@cache
def _fonts(size: int) -> list[Font]:
    fonts = [ImageFont.load_default(size)]
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts

"""The pages of a PDF or a TIFF, as media that is read only when it is used."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral
from pathlib import Path

from mtmd.errors import MediaError
from mtmd.media import pdf, tiff
from mtmd.media.decoding import NO_LIMIT, open_picture
from mtmd.media.failures import explaining
from mtmd.media.sniff import Kind, sniff
from mtmd.media.source import Source, lasting, name_of, open_source, version_of

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(-\s*([0-9]{1,9})?)?\s*")


@dataclass(frozen=True)
class Page:
    """One page. `mtmd.pages` makes them, and they can be pickled."""

    name: str
    """`path#page=N`."""
    number: int
    """From 1."""
    _source: Path | bytes = field(repr=False)
    _kind: Kind = field(repr=False)
    _index: int = field(repr=False)


def pages(source: Source, *, select: int | str | Iterable[int] | None = None) -> list[Page]:
    """Return the pages of a PDF or a TIFF. Any other picture is one page.

    Args:
        select: Page numbers from 1, or text such as "1-3,7,10-". None takes all.
    """
    name = name_of(source)
    with explaining(name, "document"), open_source(source) as file:
        kind = sniff(file, name)
        kept = lasting(source, file)
        places = page_places(kept, kind)
        numbers = _selected(select, len(places))
    return [Page(f"{name}#page={number}", number, kept, kind, places[number - 1]) for number in numbers]


def page_places(document: Path | bytes, kind: Kind) -> Sequence[int]:
    """Return a PDF's page indexes, or a TIFF's offsets."""
    if kind == "pdf":
        return range(pdf.page_count(document))
    if kind == "tiff":
        return _tiff_offsets(document, version_of(document))
    with open_source(document) as file:
        open_picture(file, kind, NO_LIMIT)  # refuses what is no picture
    return [0]


@lru_cache(maxsize=2)  # a list may name each page of a document by itself
def _tiff_offsets(document: Path | bytes, version: Hashable) -> list[int]:
    with open_source(document) as file:
        return tiff.page_offsets(file)


def whereabouts(page: Page) -> tuple[Path | bytes, Kind, int]:
    return page._source, page._kind, page._index


def _selected(select: int | str | Iterable[int] | None, count: int) -> list[int]:
    spans: list[tuple[int, int]] = []
    if isinstance(select, str):
        for text in select.split(","):
            if not (match := _RANGE.fullmatch(text)) or int(match[3] or match[1]) < int(match[1]):
                raise MediaError(f"cannot read the page choice {select!r}; write it like 1-3,7,10-")
            spans.append((int(match[1]), int(match[3] or (count if match[2] else match[1]))))
    elif select is None:
        spans = [(1, count)]
    else:
        spans = [(number, number) for number in (select if isinstance(select, Iterable) else [select])]
    for number in (end for span in spans for end in span):
        if not isinstance(number, Integral) or not 1 <= number <= count:
            raise MediaError(f"there is no page {number!r}; its pages are 1 to {count}")
    return [number for first, last in spans for number in range(first, last + 1)]

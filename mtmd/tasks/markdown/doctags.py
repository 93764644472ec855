"""Conversion of Granite-Docling's DocTags to Markdown.

A page may show such tags as text, so an element must start with a bounding box and end at a boundary.
"""

import re
from collections.abc import Iterator

from mtmd.tasks.markdown import elements

_BOX = r"(?:<loc_\d+>)+"
_START = r"<\w+><loc_\d"
_LISTS = r"</?(?:un)?ordered_list>"
_WRAPPER = r"</?(?:doctag|group|form|key_value_region)>|</(?:code|list_item)>|<page_break>"
_BOUNDARY = rf"(?=\s*(?:\Z|{_START}|{_LISTS}|{_WRAPPER}))"
_ELEMENT = re.compile(
    rf"<(?P<container>otsl|table|document_index|chart|picture|inline)>{_BOX}(?P<parts>.*?)"
    rf"(?:</(?P=container)>{_BOUNDARY}|\Z)"
    rf"|<(?P<tag>\w+)>{_BOX}(?P<text>.*?)(?:</(?P=tag)>{_BOUNDARY}|(?=(?:{_LISTS}\s*)?{_START})|\Z)"
    rf"|(?P<list>{_LISTS})",
    re.DOTALL,
)
_NOTE = re.compile(rf"<(caption|footnote)>{_BOX}(.*?)(?:</\1>|\Z)", re.DOTALL)
_NESTED = re.compile(rf"<(\w+)>{_BOX}(.*?)(?:</\1>|\Z)", re.DOTALL)
_INLINE_SPAN = re.compile(rf"<(text|formula|code)>(?:{_BOX})?(?:<_\w+_>)?(.*?)(?:</\1>|\Z)", re.DOTALL)
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow)>")
_CLASSES = re.compile(rf"^(?:(?!{_CELL.pattern})<[a-z_]+>)+|</otsl>$")
_LANGUAGE = re.compile(r"^<_([\w#+]+)_>")
_HEADING = re.compile(r"title|section_header(?:_level_(\d))?")
_MARKER = re.compile(r"^\s*(?:[•·◦▪■●○*\u2013-]|(\d{1,9})[.)])\s+")
_CUSTOM_LABEL = re.compile(r"\s*(?:[(\[]?\w{1,4}[.)\]]|\d+(?:\.\d+)+\.?)\s")


def convert_doctags(reply: str) -> str:
    blocks, lists = list[str](), _ListBuilder()
    for tag, content in _iter_elements(reply):
        if tag == "list_item":
            lists.add_item(content)
        elif tag == "/list":
            lists.close_list()
        elif tag.endswith("ordered_list"):
            lists.open_list(is_ordered=tag == "ordered_list")
        else:
            blocks += [lists.flush(), *_format_element(tag, content)]
    return "\n\n".join(filter(None, [*blocks, lists.flush()]))


def _iter_elements(tags: str) -> Iterator[tuple[str, str]]:
    """Yield each tag with its content. Text between elements is yielded as a "text" element."""
    end = 0
    for match in (*_ELEMENT.finditer(tags), None):
        if text := re.sub(f"{_WRAPPER}|{_BOX}", "", tags[end : match.start() if match else None]).strip():
            yield "text", text
        if match and match["list"]:
            yield "/list" if "/" in match["list"] else match["list"][1:-1], ""
        elif match:
            yield match["container"] or match["tag"], match["parts"] or match["text"] or ""
        end = match.end() if match else end


class _ListBuilder:
    """Accumulates the items of nested lists."""

    def __init__(self) -> None:
        self._numbers: list[int | None] = []  # for each open list, its last number, or None if unordered
        self._indents: list[int] = []  # the text columns of the last item and its parents
        self._lines: list[str] = []

    def open_list(self, *, is_ordered: bool) -> None:
        self._numbers.append(0 if is_ordered else None)

    def close_list(self) -> None:
        del self._numbers[-1:]

    def add_item(self, text: str) -> None:
        numbers, marker, bullet = self._numbers or [None], _MARKER.match(text), "- "
        if (marker and marker[1]) or (numbers[-1] is not None and not _CUSTOM_LABEL.match(text)):
            numbers[-1] = int((marker and marker[1]) or (numbers[-1] or 0) + 1)
            bullet = f"{numbers[-1]}. "
        del self._indents[len(numbers) - 1 :]
        indent = self._indents[-1] if self._indents else 0
        self._indents.append(indent + len(bullet))
        self._lines.append(" " * indent + bullet + elements.format_paragraph(_MARKER.sub("", text)))

    def flush(self) -> str:
        lines, self._lines, self._indents = self._lines, [], []
        return "\n".join(lines)


def _format_element(tag: str, content: str) -> Iterator[str]:
    if tag in ("otsl", "table", "document_index", "chart", "picture"):
        yield elements.IMAGE_PLACEHOLDER if tag in ("chart", "picture") else ""
        yield from (elements.format_paragraph(text) for _, text in _NOTE.findall(content))
        remainder = _CLASSES.sub("", _NESTED.sub(r"\2 ", _NOTE.sub("", content)).strip())
        yield convert_otsl(remainder) if _CELL.match(remainder) else elements.format_paragraph(remainder)
    elif not content.strip() and not tag.startswith("checkbox_"):
        return
    elif heading := _HEADING.fullmatch(tag):
        level = 1 if tag == "title" else min(6, int(heading[1] or 1) + 1)
        yield f"{'#' * level} {elements.format_paragraph(content)}"
    elif tag == "code":
        language = match[1].lower() if (match := _LANGUAGE.match(content)) else ""
        yield elements.format_code(_LANGUAGE.sub("", content), language.replace("unknown", ""))
    elif tag == "formula":
        yield elements.format_formula(content)
    elif tag == "inline":
        yield elements.format_paragraph(_INLINE_SPAN.sub(_format_span, content))
    elif tag in ("page_header", "page_footer"):  # comments keep them out of the text flow
        yield elements.format_comment(f"{tag.removeprefix('page_')}: {content}")
    elif tag.startswith("checkbox_"):
        yield f"- [{'x' if tag == 'checkbox_selected' else ' '}] {elements.format_paragraph(content)}"
    else:
        yield elements.format_paragraph(re.sub(r"<link_\d+>", "", content))


def _format_span(match: re.Match[str]) -> str:
    return f"${{{match[2].strip()}}}$ " if match[1] == "formula" else f"{match[2]} "


def convert_otsl(cells: str) -> str:
    """Convert an OTSL table. Markdown has no spans, so a spanning cell's text is repeated."""
    rows: list[list[str]] = []
    for line in filter(str.strip, cells.split("<nl>")):
        before, *parts = _CELL.split(line)
        row = [elements.escape_inline(before)] if before.strip() else []
        above = rows[-1] if rows else []
        for kind, text in zip(parts[::2], parts[1::2], strict=True):
            source = {"lcel": row[-1:], "xcel": row[-1:], "ucel": above[len(row) : len(row) + 1]}.get(kind)
            row.append(elements.escape_inline(text) or "".join(source or ()))
        rows.append(row)
    return elements.format_table(rows)

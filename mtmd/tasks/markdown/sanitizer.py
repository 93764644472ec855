"""Sanitizing of model-written Markdown. A page has no links or scripts, so any that appear are text."""

import re
from collections.abc import Callable
from html.parser import HTMLParser

from mtmd.tasks.markdown import elements
from mtmd.tasks.markdown.doctags import convert_otsl

_OUTER_FENCE = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:\n```)?\s*", re.DOTALL)
_BLOCK = re.compile(
    r"^ *(?P<fence>`{3,}|~{3,})(?P<language>[\w#+]*)[^`\n]*\n(?P<code>.*?)(?:^ *(?P=fence)[ \t]*$|\Z)"
    r"|(?P<table><table[^<>]*>\s*<(?:t[rhdb]|c[ao]).*?(?:</table>|\Z))"
    r"|(?P<otsl>^<[fe]cel>[^\n]*)"
    r"|^ *(?:\\\[|\$\$)(?P<tex>(?:(?!\\[][]|\$\$).)*)(?:\\\]|\$\$) *$"
    r"|!\[[\w ]*\]\(\w+\.\w+\)",  # a model's figure placeholder
    re.DOTALL | re.MULTILINE,
)
_TEX = re.compile(r"\\\(\s*((?:(?!\\\().)*?)\s*\\\)")
_SAFE_TAG = r"(?:</?su[bp]>|<br ?/?>)"  # unless it is alone on its line, which starts a block of HTML
_INLINE = re.compile(
    rf"(?P<formula>{elements.FORMULA_PATTERN})"
    rf"|(?P<kept>\\.|(?<!`)`[^`|\n]+`(?!`)|(?<=\w){_SAFE_TAG}|{_SAFE_TAG}(?= ?[\w|]))"
    r"|<(?=[\w/!?])|(?<=\])[(:]|`|~~~"
)
_LITERAL_LESS_THAN = re.compile(
    r"<(?!/?(?:t[rdh]|table)(?:\s[^<>]*)?>|/?(?:thead|tbody|tfoot|caption|br ?/?|[bip]|em|strong)>)"
)
_SUB_OR_SUPERSCRIPT = re.compile(r"<(su[bp])>([^<>$]*)</\1>")
_SPAN = re.compile(r"[1-9]\d?\d?")
_MAX_CELL_SPAN = 100


def sanitize_markdown(reply: str) -> str:
    """Normalize tables and formulas, close an unclosed fence, and escape tags and links."""
    text = match[1] if (match := _OUTER_FENCE.fullmatch(reply)) else reply
    return _convert_blocks(text, lambda prose: _INLINE.sub(_escape_match, prose).strip())


def convert_plain_text(reply: str) -> str:
    """Convert a reply that is plain text except for formulas and tables."""
    return _convert_blocks(reply, elements.format_plain_text)


def _convert_blocks(reply: str, convert_text: Callable[[str], str]) -> str:
    text, blocks, end = "\n".join(reply.splitlines()), [], 0
    for match in _BLOCK.finditer(text):
        blocks += [convert_text(_normalize_math(text[end : match.start()])), _format_block(match)]
        end = match.end()
    return "\n\n".join(filter(None, [*blocks, convert_text(_normalize_math(text[end:]))]))


def _normalize_math(text: str) -> str:
    return _TEX.sub(r"$\1$", text)


def _format_block(match: re.Match[str]) -> str:
    if match["fence"]:
        indent = match.start("fence") - match.start()
        return elements.format_code(re.sub(f"(?m)^ {{0,{indent}}}", "", match["code"]), match["language"])
    if match["table"]:
        return _HtmlTableParser(match["table"]).to_markdown()
    if match["otsl"]:
        return convert_otsl(match["otsl"])
    return elements.IMAGE_PLACEHOLDER if match["tex"] is None else elements.format_formula(match["tex"])


def _escape_match(match: re.Match[str]) -> str:
    if match["formula"]:
        return elements.escape_tex(match[0])
    return match["kept"] or "".join(f"\\{character}" for character in match[0])


class _HtmlTableParser(HTMLParser):
    """Parses an HTML table. Markdown has no spans, so a spanning cell's text is repeated."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self._cells: dict[tuple[int, int], list[str]] = {}
        self._row, self._column = -1, 0
        self._caption = self._text = list[str]()
        html = _SUB_OR_SUPERSCRIPT.sub(lambda m: f"${'^' if m[1] == 'sup' else '_'}{{{m[2]}}}$", html)
        self.feed(_LITERAL_LESS_THAN.sub("&lt;", _normalize_math(html)))
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row, self._column = self._row + 1, 0
        elif tag in ("td", "th"):
            self._row, self._text = max(0, self._row), []
            while (self._row, self._column) in self._cells:
                self._column += 1
            spans = (str(dict(attrs).get(name)) for name in ("rowspan", "colspan"))
            rows, columns = (min(int(n), _MAX_CELL_SPAN) if _SPAN.fullmatch(n) else 1 for n in spans)
            for row in range(self._row, self._row + rows):
                self._cells |= {(row, self._column + column): self._text for column in range(columns)}
        elif tag in ("br", "p"):
            self._text.append(" ")

    def handle_data(self, data: str) -> None:
        self._text.append(data)

    def to_markdown(self) -> str:
        width = 1 + max((column for _, column in self._cells), default=-1)
        rows = [
            [elements.escape_inline("".join(self._cells.get((row, column), ""))) for column in range(width)]
            for row in range(self._row + 1)
        ]
        caption = elements.format_paragraph("".join(self._caption))
        return "\n\n".join(filter(None, [caption, elements.format_table(rows)]))

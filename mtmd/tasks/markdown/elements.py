"""Formatting and escaping of GitHub Flavored Markdown elements."""

import re
from collections.abc import Sequence

IMAGE_PLACEHOLDER = "<!-- picture -->"
FORMULA_PATTERN = r"(?<![\\$])\$(?:[_^]\{[^$`\n]*\}\$|[^\s$`](?:[^$`\n]*[^\s$`\\])?\$(?!\w))"
"""Pandoc's rule, under which "$5 or $6" is text. Only a subscript or superscript may adjoin a word."""

_TEX_FORMULA = re.compile(rf"((?=\$[^$]*[\\^_{{=]){FORMULA_PATTERN})")
_INLINE_MARKUP = re.compile(r"[\\`*~$|]|(?<![^\W_])_|_(?![^\W_])|<(?=\S)|&(?=#?\w+;)|(?<=\])[(:]")
_BLOCK_MARKUP = re.compile(r"^(?=[#>+=-])|^\d+(?=[.)](?: |$))|(?<= )(?=#+$)")


def escape_inline(text: str) -> str:
    """Return `text` on one line with all markup escaped, except formulas between dollar signs."""
    parts = _TEX_FORMULA.split(" ".join(text.split()))
    parts[::2] = (_INLINE_MARKUP.sub(r"\\\g<0>", part) for part in parts[::2])
    parts[1::2] = map(escape_tex, parts[1::2])
    return "".join(parts)


def format_paragraph(text: str) -> str:
    return _BLOCK_MARKUP.sub(r"\g<0>\\", escape_inline(text))


def format_plain_text(text: str) -> str:
    """Escape unstructured `text`, keeping its paragraphs and line breaks."""
    blocks = (block.strip().splitlines() for block in re.split(r"\n\s*\n", text))
    return "\n\n".join("\n".join(map(format_paragraph, lines)) for lines in blocks if lines)


def format_formula(tex: str) -> str:
    return f"$${escape_tex(' '.join(tex.split()))}$$"


def escape_tex(tex: str) -> str:
    """Insert spaces, which TeX ignores, so that a renderer without math support finds no tag or link."""
    return re.sub(r"<(?=\S)|\](?=[(:])|(?<!\\)\$(?=\$)", r"\g<0> ", tex)


def format_code(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.strip("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def format_comment(text: str) -> str:
    return f"<!-- {re.sub('(?<=--)(?=!?>)', ' ', ' '.join(text.split()))} -->"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` of Markdown cells. The first row becomes the header, which a table requires."""
    column_count = max(map(len, rows), default=0)
    if not column_count:
        return ""
    header, *body = ([*row, *[""] * (column_count - len(row))] for row in rows)
    padded_rows = header, ["---"] * column_count, *body
    lines = ([re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in padded_rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

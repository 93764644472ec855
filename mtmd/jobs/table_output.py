"""Spreadsheet-safe CSV output, and edit detection for tables that are exported from a hidden journal."""

import csv
import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from mtmd.errors import Error
from mtmd.output import INTERNAL, Kind, Output, replacing, write_whole

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# A spreadsheet evaluates the first as a formula, and converts the second to a number, date or boolean.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r']")
_TYPED_VALUE = re.compile(rf"true|false|(?=.*\d)(?>[\d\s.,:/%$€£¥()+-]|{_MONTH}|[ap]m|[et])++", re.IGNORECASE)


def get_journal_path(table: Path) -> Path:
    return table.with_name(f".{table.name}.jsonl")


def was_deleted(table: Path) -> bool:
    """Distinguish a table that the user deleted from one that a run failed to write."""
    return not table.exists() and _get_digest_path(table).exists()


def _is_unedited(table: Path, *, has_journal: bool) -> bool:
    if get_journal_path(table).exists() != has_journal:
        return False
    digests = _get_digest_path(table)
    return digests.exists() and _compute_digest(table) in digests.read_text().split()


ANSWER_TABLE = Kind("as a run of mtmd ask left it", partial(_is_unedited, has_journal=True))
TAG_TABLE = Kind("as mtmd tag left it", partial(_is_unedited, has_journal=False))


def write_csv(output: Output, columns: Iterable[str], rows: Iterable[Iterable[str | float | None]]) -> None:
    """Write a CSV file with a byte order mark, which Excel needs to detect UTF-8."""
    with (
        replacing_table(output) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerows(map(_escape_cell, row) for row in chain([columns], rows))


@contextmanager
def replacing_table(output: Output) -> Iterator[Path]:
    """Yield a temporary path that replaces `output`, and record its digest for edit detection."""
    table = Path(output.path)
    with replacing(output) as temporary:
        yield temporary
        if table.exists() and table.stat().st_size and not output.kind.describes(table):
            _get_digest_path(table).unlink(missing_ok=True)
            raise Error(f"{table} was edited during the run; no results are lost, so rename it and run again")
        # The old table's digest is kept too, in case a kill prevents the replacement.
        with write_whole(_get_digest_path(table), INTERNAL) as digests:
            digests.write_text(" ".join(map(_compute_digest, filter(Path.exists, (temporary, table)))))


def _get_digest_path(table: Path) -> Path:
    return table.with_name(f".{table.name}.sha256")


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _escape_cell(cell: str | float | None) -> str | float | None:
    is_ambiguous = isinstance(cell, str) and (_FORMULA.match(cell) or _TYPED_VALUE.fullmatch(cell.strip()))
    return f"'{cell}" if is_ambiguous else cell

"""An append-only JSON Lines file with one writer. A kill may truncate it, and a user may edit it."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mtmd.errors import Error, MediaError, brief
from mtmd.output import Output, explained_writing, replacing, sync_folder

_LINE_PREFIX = b'{"name": '


class Journal:
    """Exhaust `iter_lines` before writing, and write only while holding the file's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file_size = self.end = 0
        self._missing_newline = b""

    def iter_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each line's number, offset and bytes, except blank lines and a truncated last line."""
        self._file_size = self.end = 0
        self._missing_newline = b""
        try:
            with self.path.open(encoding="latin-1", newline="") as file:  # one character per byte
                for number, text in enumerate(file, 1):
                    offset, line = self._file_size, _strip_line(text)
                    self._file_size += len(text)
                    has_newline = text[-1] in "\r\n"
                    if has_newline or not _is_truncated_line(line):
                        self.end, self._missing_newline = self._file_size, b"" if has_newline else b"\n"
                        if line:
                            yield number, offset, line
        except FileNotFoundError:
            pass
        except OSError as error:
            raise MediaError(f"{self.path}: cannot read: {brief(error)}") from error

    def read_lines_at(self, offsets: Iterable[int]) -> Iterator[bytes]:
        if offsets := list(offsets):
            with self.path.open(encoding="latin-1", newline="") as file:
                position = 0
                for offset in offsets:
                    if offset != position:  # a seek discards the read buffer
                        file.seek(offset)
                    position = offset + len(text := file.readline())
                    yield _strip_line(text)

    @property
    def is_truncated(self) -> bool:
        return self._file_size > self.end

    def validate_unchanged(self) -> None:
        """Raise if the file's size changed since it was read, which invalidates the offsets."""
        if (self.path.stat().st_size if self.path.exists() else 0) != self._file_size:
            raise self.create_changed_error()

    def create_changed_error(self) -> Error:
        return Error(f"{self.path} was moved or changed during the run, and is left as is; rerun to resume")

    def append(self, lines: Iterable[bytes]) -> int:
        """Append `lines` atomically, and return the offset of the first."""
        start = self.end + len(self._missing_newline)
        content = memoryview(self._missing_newline + b"".join(line + b"\n" for line in lines))
        with explained_writing(self.path):
            self.validate_unchanged()
            with self.path.open("ab", buffering=0) as file:
                try:
                    if self.is_truncated:
                        file.truncate(self.end)
                    self._file_size = self.end
                    while self._file_size < self.end + len(content):
                        self._file_size += file.write(content[self._file_size - self.end :])
                    os.fsync(file.fileno())
                except OSError:
                    with suppress(OSError):
                        self._file_size = file.truncate(self.end)
                    raise
        if not self.end:
            sync_folder(self.path.parent)
        self.end, self._missing_newline = self._file_size, b""
        return start

    def rewrite(self, output: Output, lines: Iterable[bytes]) -> None:
        """Replace the file's content atomically. Call `iter_lines` again afterwards."""
        with replacing(output) as temporary, temporary.open("wb") as file:
            file.writelines(line + b"\n" for line in lines)
            self.validate_unchanged()
        sync_folder(output.target.parent)


def _strip_line(line: str) -> bytes:
    """Remove whitespace, an editor's byte order mark, and the zeros that a power failure can leave."""
    return line.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")


def _is_truncated_line(line: bytes) -> bool:
    """Distinguish the prefix of a journal line from a complete line, and from one with a syntax error."""
    try:
        json.loads(line.decode("latin-1"))
    except json.JSONDecodeError as error:
        is_at_end = error.msg.startswith("Unterminated") or error.pos >= len(line) - len(r"\u0000")
        return is_at_end and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])
    return False

"""How many bytes a sound file says it has. FFmpeg plays what is left of one that was cut, with no error."""

import io
import re
from typing import IO

from mtmd.media.failures import damaged
from mtmd.media.source import from_start

_UNKNOWN = {b"RIFF": 0x7FFF0000, b"FORM": 0x7F000000}  # or more: the file was written to a pipe
_MISCOUNTED = 1024  # writers differ on whether headers and tags count
_LONGEST_OGG_PAGE, _MOST_CAF_CHUNKS = 65307, 64
_XING = re.compile(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\3\7\x0b\x0f].{4}(.{4})", re.DOTALL)


def refuse_if_cut(file: IO[bytes]) -> None:
    slack = 0 if from_start(file, 4) == b"OggS" else _MISCOUNTED
    if (size := _size_of(file)) < (stated := _stated_bytes(file)) - slack:
        raise damaged("sound", f"it has {size:,} of at least {stated:,} bytes")


def is_joined_mp3(file: IO[bytes]) -> bool:
    """FFmpeg says so of one a sixteenth larger than it states, and then guesses its length."""
    start, length = _mp3_span(file)
    return 0 < length < 16 * (_size_of(file) - start - length)


def _stated_bytes(file: IO[bytes]) -> int:
    """Return 0 if it does not say."""
    head = from_start(file, 32)
    match head[:4]:
        case b"RIFF" | b"FORM" if head[8:12] != b"AVI ":
            size = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
            return 8 + size if size < _UNKNOWN[head[:4]] else 0
        case b"RF64" | b"riff":
            size = int.from_bytes(head[20:28] if head[:4] == b"RF64" else head[16:24], "little")
            return size if size < 2**62 else 0
        case b"caff":
            return _end_of_caf_data(file)
        case b"OggS":
            return _end_of_last_page(file)
    return sum(_mp3_span(file))


def _end_of_caf_data(file: IO[bytes]) -> int:
    end = 8
    for _ in range(_MOST_CAF_CHUNKS):
        header = _read(file, end, 12)
        if len(header) < 12 or (size := int.from_bytes(header[4:], signed=True)) not in range(2**48):
            break
        end += 12 + size
        if header[:4] == b"data":
            return end
    return 0


def _end_of_last_page(file: IO[bytes]) -> int:
    """Recorders often leave out the flag that ends a stream, so only a broken page shows a cut."""
    size = _size_of(file)
    _, mark, rest = _read(file, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE).rpartition(b"OggS\0")
    page = mark + rest
    segments = int.from_bytes(page[26:27])
    return size - len(page) + 27 + segments + sum(page[27 : 27 + segments]) if mark else 0


def _mp3_span(file: IO[bytes]) -> tuple[int, int]:
    """Return where its frames start and how many bytes they take, or zeros if it does not say."""
    head = from_start(file, 10)
    tag = 10 + sum(byte << 7 * at for at, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
    found = _XING.match(_read(file, tag, 64))
    return (tag, int.from_bytes(found[1])) if found else (0, 0)


def _size_of(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    content = file.read(count)
    file.seek(0)
    return content

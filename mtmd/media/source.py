"""Paths, bytes, data and file URLs, and open files, all as one seekable stream."""

import base64
import hashlib
import io
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeGuard, cast
from urllib.parse import unquote_to_bytes

from mtmd.errors import MediaError, brief
from mtmd.files import exists, why_unreadable
from mtmd.media.failures import explaining

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
_FILE_URL = re.compile(r"file:(//(localhost)?)?(?P<path>/(?!/).*)", re.IGNORECASE | re.DOTALL)
_TICK_SECONDS = 0.02  # a file's times come from a clock that moves in steps

_locks: defaultdict[object, threading.RLock] = defaultdict(threading.RLock)
if hasattr(os, "register_at_fork"):  # a child would never get a lock that another thread held
    os.register_at_fork(after_in_child=_locks.clear)


def lock_of(shared: object) -> AbstractContextManager[object]:
    """Return the lock for a caller's file or PIL image, which several threads may be given at once."""
    return _locks[type(shared), id(shared) % 251]


def is_source(media: object) -> TypeGuard[Source]:
    return isinstance(media, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(media, "read")


def name_of(media: object) -> str:
    """Return what to call an input in a message."""
    if isinstance(media, str) and _is_data_url(media):
        return "the data URL"
    if isinstance(media, str | os.PathLike):
        return os.fsdecode(media) or "''"
    name = getattr(media, "name", None) or getattr(media, "filename", None)
    if isinstance(name, str) and name:
        return name
    is_bytes = isinstance(media, bytes | bytearray | memoryview | io.BytesIO)
    return "the given bytes" if is_bytes else f"the given {type(media).__name__}"


def named(content: bytes, name: str) -> IO[bytes]:
    """Return bytes as a file, so that messages call them by a name."""
    file = io.BytesIO(content)
    file.name = name
    return file


@contextmanager
def open_source(source: Source) -> Iterator[IO[bytes]]:
    """Yield the content from its first byte. A caller's file is left open, where it stood."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif isinstance(source, str) and _is_data_url(source):
        yield io.BytesIO(data_url_bytes(source))
    elif isinstance(source, str | os.PathLike):
        with _open_path(source) as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    elif isinstance(source, io.TextIOBase):
        raise MediaError(f"{name_of(source)}: the file is open as text; open it with mode 'rb'")
    elif not hasattr(source, "read"):
        kinds = "a path, bytes, a binary file, a PIL image, an array or a tensor"
        raise MediaError(f"a {type(source).__name__} is not a picture; pass {kinds}")
    else:
        with lock_of(source), _borrow(source) as file:
            yield file


@contextmanager
def _borrow(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with ExitStack() as afterwards:
        try:
            if hasattr(file, "seekable") and file.seekable():
                afterwards.callback(file.seek, file.tell())
                file.seek(0)
            else:
                file = io.BytesIO(file.read())
        except (OSError, ValueError) as error:
            raise MediaError(f"{name_of(file)}: cannot read: {brief(error)}") from error
        yield file


def from_start(file: IO[bytes], count: int = -1) -> bytes:
    """Read a file's first bytes, or all, and rewind it."""
    file.seek(0)
    content = file.read(count)
    file.seek(0)
    return content


def rereadable(media: Any, largest_file: float = 0) -> Any:
    """Copy an open file, a pipe, a data URL or a small file into memory. Return anything else as it is."""
    with explaining(name_of(media)):
        if isinstance(media, str | os.PathLike):
            if os.path.isfile(path := local_path(media)) and Path(path).stat().st_size > largest_file:  # noqa: PTH113
                return media
        elif not hasattr(media, "read"):
            return media
        with open_source(media) as file:
            return named(file.read(), name_of(media))


def lasting(source: Source, file: IO[bytes]) -> Path | bytes:
    """Return an open source as a path or as bytes, which can be opened again and pickled."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := local_path(source)):  # noqa: PTH113
        return Path(path).absolute()
    return source if isinstance(source, bytes) else from_start(file)


def digest_of(source: Source) -> str:
    with explaining(name_of(source)), open_source(source) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def version_of(document: Path | bytes) -> Hashable:
    """Return a key that changes when the document does. It reads none of the content."""
    if isinstance(document, bytes):
        return document  # Python keeps its hash
    try:
        status = document.stat()
    except OSError as error:
        raise MediaError(why_unreadable(error)) from error
    if 0 <= (age := time.time() - status.st_ctime) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS - age)  # so that the next write gets another time
    return document, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def local_path(given: str | os.PathLike[str]) -> str:
    """Return the path that a file URL stands for, and any other name as it is."""
    name = os.fsdecode(given)
    if not (match := _FILE_URL.fullmatch(name)) or exists(name):
        return name
    path = match["path"].removeprefix("/") if os.name == "nt" else match["path"]
    decoded = os.fsdecode(unquote_to_bytes(os.fsencode(path)))
    return path if exists(path) and not exists(decoded) else decoded  # people write "file://" + path


def _open_path(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        return Path(local_path(path)).open("rb")
    except (OSError, ValueError) as error:
        if isinstance(path, str) and path.lower().startswith(("http://", "https://")):
            raise MediaError(f"{path}: mtmd does not fetch URLs; download the file first") from error
        if isinstance(path, str) and path.lower().startswith("file://") and not _FILE_URL.fullmatch(path):
            raise MediaError(f"{path}: this URL names a host; write file:///absolute/path") from error
        raise MediaError(f"{name_of(path)[:300]}: {why_unreadable(error)}") from error


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:" and "," in text and not exists(text)


def as_data_url(text: str) -> str:
    """Take bare base64 too."""
    return text if _is_data_url(text) else f"data:;base64,{text}"


def data_url_bytes(url: str) -> bytes:
    header, _, payload = url.partition(",")
    return _from_base64(payload) if header.lower().endswith(";base64") else _unquoted(payload)


def data_url_frames(url: str) -> list[bytes] | None:
    """Return the pictures in vLLM's `data:video/jpeg;base64,FRAME,FRAME`, or None for any other URL."""
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:video/jpeg;") and header.lower().endswith(";base64")):
        return None
    return [_from_base64(frame) for frame in payload.split(",") if frame.strip()]


def _unquoted(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="replace"))


def _from_base64(text: str) -> bytes:
    """Take either alphabet, with or without padding."""
    digits = b"".join(_unquoted(text).split()).rstrip(b"=").replace(b"-", b"+").replace(b"_", b"/")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise MediaError(f"the data URL: damaged base64: {brief(error)}") from error

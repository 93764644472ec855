"""The identity of a job's input: its content's digest, and the file status that is a shortcut to it."""

import hashlib
import os
import stat
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import xxhash

from mtmd.errors import MediaError
from mtmd.files import is_url, why_unreadable


class FileVersion(NamedTuple):
    """A file's status and digest. Its field names are keys of a journal's lines."""

    size: int
    mtime_ns: float
    """For a download, its CRC-32."""
    ctime_ns: float = 0
    inode: float = 0
    digest: str | None = None
    """The content's XXH3-128. None if it is not computed yet, or if an earlier release stored none."""

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "FileVersion":
        times = entry["mtime_ns"] + 0, entry.get("ctime_ns", 0) + 0  # a TypeError for a damaged line
        return cls(entry["size"], *times, entry.get("inode", 0) + 0, entry.get("digest"))

    @classmethod
    def from_path(cls, path: str) -> "FileVersion":
        try:
            status = os.stat(path)  # noqa: PTH116  # a Path costs more than the call
        except (OSError, ValueError) as error:
            raise MediaError(f"{path[:300]}: {why_unreadable(error)}") from error
        if not stat.S_ISREG(status.st_mode):
            raise MediaError(f"{path}: not a regular file, so a later run could not detect a change")
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    @classmethod
    def from_download(cls, content: bytes) -> "FileVersion":
        return cls(len(content), zlib.crc32(content), digest=xxhash.xxh3_128_hexdigest(content))

    def to_entry(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value or key in ("size", "mtime_ns")}

    def has_same_status(self, other: "FileVersion") -> bool:
        """Compare the status as doubles, because jq and JavaScript keep only 53 bits of an integer."""
        return self[:4] == other[:4] or list(map(float, self[:4])) == list(map(float, other[:4]))

    def has_same_content(self, other: "FileVersion") -> bool:
        """Compare the digests or, if one is missing, the size and the modification time."""
        if self.digest and other.digest:
            return self.digest == other.digest
        return self.size == other.size and float(self.mtime_ns) == float(other.mtime_ns)

    def with_digest(self, path: str) -> "FileVersion":
        return self if self.digest else self._replace(digest=_compute_digest(path, self))

    def matches_file(self, path: str) -> bool:
        """Return whether the file at `path` has this content. It is hashed only if its status differs."""
        with suppress(MediaError):
            current = FileVersion.from_path(path)
            if current.size == self.size:
                return self.has_same_status(current) or self.has_same_content(current.with_digest(path))
        return False


class JobInput(NamedTuple):
    """One item of a job: a file, a download or a page of a document."""

    name: str
    file: str
    """`name` without its page."""
    version: FileVersion
    source: str
    """The absolute path, or the URL, which may contain secrets."""

    @property
    def location(self) -> str:
        """`source` with the item's page."""
        return self.source + self.name.removeprefix(self.file)

    def with_digest(self) -> "JobInput":
        """Return a copy with the digest. An unreadable file gets none, and fails when the job opens it."""
        with suppress(MediaError):
            return self._replace(version=self.version.with_digest(self.source))
        return self

    def to_entry(self, stored_path: str) -> dict[str, Any]:
        """Return the keys that identify the input in a journal's line."""
        path = {} if is_url(self.source) else {"path": stored_path}
        return {"name": self.name, "file": self.file, **path, **self.version.to_entry()}


@lru_cache(maxsize=64)  # for a document's pages, and for the server's requests about one file
def _compute_digest(path: str, status: FileVersion) -> str:
    try:
        with Path(path).open("rb") as file:
            return str(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest())
    except OSError as error:
        raise MediaError(f"{path}: {why_unreadable(error)}") from error


def canonicalize_path(path: str, resolve_directory: Callable[[str], str] = os.path.realpath) -> str:
    """Return `path` with its directory resolved. A symbolic link to a file is not followed."""
    directory, name = os.path.split(path)
    return os.path.join(resolve_directory(directory), name)  # noqa: PTH118


def rename_entry(entry: Mapping[str, Any], file: str) -> dict[str, Any]:
    return {**entry, "name": file + entry["name"].removeprefix(entry["file"]), "file": file}

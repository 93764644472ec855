"""Expansion of files, directories and a path list on stdin into file names."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from mtmd.errors import MediaError, brief
from mtmd.files import PICTURE_ENDINGS, SOUND_ENDINGS, VIDEO_ENDINGS, exists
from mtmd.index.manifest import is_folder_of_embeddings
from mtmd.media.sniff import HEAD_BYTES, is_stream_or_avi, looks_like_media, looks_like_sound
from mtmd.media.source import local_path

_MEDIA_NAME = re.compile(
    rf".*\.(?:(?P<picture>{PICTURE_ENDINGS})|(?P<video>{VIDEO_ENDINGS})|(?P<sound>{SOUND_ENDINGS}))",
    re.IGNORECASE | re.DOTALL,
)
_TYPESCRIPT_OR_VIDEO = ".ts", ".mts"
# Directories in which operating systems and file servers keep thumbnails, snapshots and deleted files.
_SYSTEM_DIRECTORY = re.compile(
    r"@eaDir|@__thumb|@Transcode|[#@$]recycle(\.bin)?|[#~]snapshot|@sharesnap|@Recently-Snapshot|__MACOSX|"
    r"(?-i:RECYCLE[RD])|System Volume Information|Network Trash Folder|lost\+found|.*\.lrdata",
    re.IGNORECASE,
)
_TEXT_MEDIA_MAGIC = re.compile(rb"%PDF-[0-9]|<\?xml|<svg\s|<!--|<!DOCTYPE|P[1-6]\s+[0-9#]")


@dataclass
class FileLister:
    """Lists the files of `kinds`: "picture" (which includes documents), "video" and "sound"."""

    kinds: Collection[str]
    ignored_count: int = 0
    """The number of files of other kinds in the directories, such as captions and labels."""

    def iter_files(self, inputs: Iterable[str], output: Path | None) -> Iterator[str | MediaError]:
        """Yield each name once, as it was spelled. The input "-" expands to the lines of stdin."""
        seen, excluded = set(), {os.path.realpath(output)} if output else set()
        accepted_kinds = *self.kinds, "unreadable"
        for name in chain.from_iterable(_read_stdin_paths() if name == "-" else [name] for name in inputs):
            path = local_path(name)  # a later run needs the file's size and time
            is_directory = path and exists(path) and Path(path).is_dir()
            if is_directory and os.path.realpath(path) in excluded:
                raise MediaError(f"{path} is both an input and the output; write to another directory")
            if is_directory and is_folder_of_embeddings(path):
                raise MediaError(f"{path} is an embedding index, which only mtmd embed accepts as an input")
            for file in _walk_directory(path, excluded) if is_directory else [path]:
                if file in seen:
                    continue
                seen.add(file)
                if not is_directory or isinstance(file, MediaError) or _detect_kind(file) in accepted_kinds:
                    yield file
                else:
                    self.ignored_count += os.path.realpath(file) not in excluded


def _read_stdin_paths() -> Iterator[str]:
    if sys.stdin is None:
        raise MediaError("stdin is closed, so no list of paths can be read from it")
    content = sys.stdin.buffer.read()
    names = os.fsdecode(content).split("\0")
    if len(names) > 1 and not names[-1] and exists(names[-2]):  # the format of `find -print0`
        yield from names[:-1]
        return
    encoding = json.detect_encoding(content)  # Windows PowerShell writes UTF-16
    text = content.decode(encoding, "replace") if "16" in encoding else os.fsdecode(content)
    if "\0" in text or (_TEXT_MEDIA_MAGIC.match(content) and not exists(text.splitlines()[0])):
        raise MediaError("stdin is not a list of paths, one per line; to embed an image, pass its path")
    for line in text.split("\n"):
        parts = [line] if "\r" not in line or exists(line) else line.split("\r")
        yield from filter(None, map(_strip_path, parts))


def _strip_path(line: str) -> str:
    """Strip whitespace and then quotes, stopping at the first variant that exists."""
    line = line.removeprefix("\ufeff")
    stripped = line.strip()
    is_quoted = len(stripped) > 1 and stripped[0] == stripped[-1] and stripped[0] in "\"'"
    if stripped == line and not is_quoted:
        return line
    return next(filter(exists, (line, line.rstrip(), stripped)), stripped[1:-1] if is_quoted else stripped)


def _walk_directory(directory: str, excluded: set[str]) -> Iterator[str | MediaError]:
    """Yield the files below `directory`. Symbolic links are followed, except into `excluded` or a cycle."""
    real_path = os.path.realpath(directory)
    if real_path in excluded:
        return
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError as error:
        yield MediaError(f"{directory}: cannot list: {brief(error)}")
        return
    for entry in sorted(entries, key=lambda entry: entry.name):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            if not _SYSTEM_DIRECTORY.fullmatch(entry.name):
                yield from _walk_directory(entry.path, excluded | {real_path})
        else:
            yield sys.intern(entry.path)  # shared with the job state's names


def _detect_kind(path: str) -> str | None:
    """Return the file's media kind or None. An "unreadable" file is listed, so that its error is reported."""
    may_be_typescript = path.lower().endswith(_TYPESCRIPT_OR_VIDEO)
    if (match := _MEDIA_NAME.fullmatch(path)) and not may_be_typescript:
        return match.lastgroup
    try:
        if not Path(path).is_file():
            return None if exists(path) else "unreadable"  # a broken link may point to an unmounted disk
        with Path(path).open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError:
        return "unreadable"
    if is_stream_or_avi(head) or (may_be_typescript and b"\0\0\1" in head):
        return "video"
    return "picture" if looks_like_media(head) else "sound" if looks_like_sound(head) else None

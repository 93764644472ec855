"""Files' names and stamps, and what a file is when it is not what was wanted."""

import os
import re
from pathlib import Path

from mtmd.errors import brief

StrPath = str | os.PathLike[str]
PICTURE_ENDINGS = (
    r"png|jpe?g|jfif|webp|avif|gif|bmp|tiff?|hei[cf]|p[bgp]m|pdf|jp2|j2k|jp[fx]|ico|tga|"
    r"jxl|svgz?|psd|exr|dng|cr[23]|nef|arw|orf|raf|rw2"  # these are not read, and must be reported
)
VIDEO_ENDINGS = r"mp4|m4v|mov|mkv|webm|avi|mpe?g|m2ts?|mts|vob|flv|f4v|og[vm]|wmv|asf|3g[p2]|qt|mxf|rmvb|dv"
SOUND_ENDINGS = r"wav|w64|flac|mp3|m4[ab]|aac|og[ga]|opus|spx|aiff?|caf|amr|wma|mka|weba"
MEDIA_ENDINGS = f"{PICTURE_ENDINGS}|{VIDEO_ENDINGS}"
_ONE_PAGE = re.compile(r"(?P<path>.+)#page=(?P<number>[0-9]{1,9})", re.DOTALL)


def exists(path: StrPath) -> bool:
    """Like `Path.exists`, but false for text that cannot be a path, such as a long prompt."""
    return os.path.exists(path)  # noqa: PTH110


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://")) and not exists(name)


def split_page(path: str) -> tuple[str, int | None]:
    """Take `#page=N` off a name, unless a file has that very name."""
    match = _ONE_PAGE.fullmatch(path)
    return (match["path"], int(match["number"])) if match and not exists(path) else (path, None)


def short_name(source: str) -> str:
    """Return a model's name for others to see. A local path would say too much about the machine."""
    path = os.path.expanduser(source)  # noqa: PTH111
    return Path(os.path.abspath(path)).name if exists(path) else source  # noqa: PTH100


def absolute_source(source: str) -> str:
    """Return a model's name as it can be loaded from any working directory."""
    path = os.path.expanduser(source)  # noqa: PTH111
    return str(Path(path).absolute()) if exists(path) else source


def as_utf8(text: str) -> str:
    """Escape what is not Unicode, as a file's name may be."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def change_stamp(path: StrPath) -> tuple[int, int]:
    """Return what changes when a file is written: its size, and its time in nanoseconds."""
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns


def failed_download(head: bytes) -> str | None:
    """Name the things that a failed download leaves in a file's place, from its first bytes."""
    if not head:
        return "the file is empty"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html", b"<head")):
        return "this is an HTML page, probably an error page; download the file again"
    return None


def why_unreadable(error: Exception) -> str:
    """Say why a path could not be opened."""
    if isinstance(error, FileNotFoundError):
        return "no such file"
    if isinstance(error, IsADirectoryError):
        return "this is a directory, not a file"
    return f"cannot open: {brief(error)}"

"""Paths as people type, drag and complete them in the chat."""

import glob
import os
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mtmd.errors import MediaError
from mtmd.files import MEDIA_ENDINGS, SOUND_ENDINGS, exists, is_url, split_page

_ENDING = re.compile(rf"\.({MEDIA_ENDINGS}|{SOUND_ENDINGS})\b['\"]?", re.IGNORECASE)
_MEANT_AS_A_FILE = re.compile(rf"""(['"][^'"]*|(\\.|[^\s\\])*){_ENDING.pattern}|\S*/\S*\*""", re.IGNORECASE)
_LONGEST_PATH = 4096


def files_and_question(text: str) -> tuple[list[str], str]:
    """Split what follows /image: paths, patterns and URLs, and then any words."""
    files: list[str] = []
    while text := text.strip():
        ends = [word.end() for word in re.finditer(r"\S+", text[:_LONGEST_PATH])]
        found = next(((each, end) for end in ends[::-1] if (each := _named_by(text[:end]))), None)
        if found is None:
            if not files or _MEANT_AS_A_FILE.match(text):
                raise MediaError(f"{_unquoted(text)[:300]}: no such file")
            break
        files, text = files + found[0], text[found[1] :]
    return files, text


def leading_file(line: str) -> str | None:
    """Return the picture or video whose path a message starts with, if there is one."""
    paths = (_unquoted(line[: ending.end()]) for ending in _ENDING.finditer(line[:_LONGEST_PATH]))
    return next(filter(exists, paths), None)


def completions(line: str, commands: Collection[str]) -> list[str]:
    """Return what the last word of a line may become. A path may have spaces, so it may begin earlier."""
    if " " not in line:
        return [f"{command} " for command in commands if command.startswith(line)]
    word = len(line) - line.rindex(" ") - 1
    for start in (space.end() for space in re.finditer(" ", line)):
        full = os.path.expanduser(line[start:])  # noqa: PTH111
        if found := sorted(glob.glob(glob.escape(full) + "*")):  # noqa: PTH207
            typed = line[len(line) - word :]
            return [typed + path[len(full) :] + ("/" if Path(path).is_dir() else " ") for path in found]
    return []


def _named_by(text: str) -> list[str]:
    if is_url(text):
        return [] if " " in text else [text]
    if exists(split_page(path := _unquoted(text))[0]):
        return [path]
    is_pattern = "*" in path or bool(_ENDING.search(path))  # a question's own ? is none
    return sorted(filter(os.path.isfile, glob.glob(path))) if is_pattern else []  # noqa: PTH207


def _unquoted(text: str) -> str:
    """A file that is dragged into a terminal arrives escaped, as for a shell."""
    with suppress(ValueError, RuntimeError):
        if not exists(text) and "://" not in text:
            words = shlex.split(text)
            return str(Path(words[0] if len(words) == 1 else text).expanduser())
    return text

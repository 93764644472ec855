"""Where a line's file is now. The folder may have moved or been copied since, with its files or alone."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtmd.files import exists, is_url
from mtmd.jobs.journal.file_tracking import count_missing_parts
from mtmd.jobs.journal.inputs import canonicalize_path, rename_entry


def path_in(entry: Mapping[str, Any], home: str) -> str:
    """Return the file's absolute path, or its URL. `home` is the folder's real path."""
    file: str = entry["file"]
    if "path" not in entry and is_url(file):
        return file
    path: str = entry.get("path") or canonicalize_path(file)
    if (old_home := entry.get("folder")) is None:  # an older line, whose name may be all there is to go by
        guesses = (canonicalize_path(os.path.join(start, file)) for start in ("", os.path.dirname(home)))  # noqa: PTH118, PTH120
        return path if exists(path) else next((each for each in guesses if _fits(each, entry)), path)
    if old_home == home or Path(path).drive != Path(old_home).drive:
        return path
    carried: str = os.path.normpath(os.path.join(home, os.path.relpath(path, old_home)))  # noqa: PTH118
    if exists(carried) and exists(path):  # all was copied, unless the folder alone has left
        usual = (carried, path) if exists(old_home) else (path, carried)
        return max(usual, key=lambda each: _fits(each, entry))  # other files may have taken the old place
    return min(path, carried, key=count_missing_parts)


def get_page(entry: Mapping[str, Any]) -> int | None:
    page = entry["name"].removeprefix(entry["file"]).removeprefix("#page=")
    return int(page) if page else None


def relocate_entry(entry: dict[str, Any], home: str) -> dict[str, Any]:
    """Return a line with its file's present path, given that its index is now in the directory `home`."""
    if entry.get("folder", home) == home:
        return entry
    file, path = entry["file"], path_in(entry, home)
    if Path(file).is_absolute() and path != entry["path"]:
        file = path + (file.removeprefix(entry["path"]) if file.startswith(entry["path"]) else "")
    return rename_entry(entry, file) | {"path": path, "folder": home}


def _fits(path: str, entry: Mapping[str, Any]) -> bool:
    return exists(path) and Path(path).stat().st_size == entry["size"]

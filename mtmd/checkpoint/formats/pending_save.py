"""Replacing the files of a model directory, so that an interrupted replacement can be completed.

The new files are first renamed into `PENDING_DIRECTORY` in one step. Then all old files are deleted, and
only then are the new ones moved in. config.json is deleted first and moved last, so no intermediate state
loads, and old and new shards never coexist.
"""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mtmd.errors import CheckpointError
from mtmd.files import exists
from mtmd.output import Kind, explained_writing, lock_output, sync_file, sync_folder

PENDING_DIRECTORY = ".mtmd-pending"
_DELETION_LIST = ".delete.json"
_CONFIG = "config.json"
_ANY_DIRECTORY = Kind("a directory", lambda _: True, CheckpointError, is_folder=True)


def list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files in `directory` and in its immediate subdirectories."""
    paths = *directory.glob("*"), *directory.glob("*/*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


def has_pending_save(directory: Path) -> bool:
    return exists(directory / PENDING_DIRECTORY)


def commit_save(staging: Path, directory: Path, old_files: Collection[str]) -> None:
    """Replace `old_files` in `directory` with the files in `staging`. The caller holds its lock."""
    (staging / _DELETION_LIST).write_text(json.dumps(sorted(old_files)))
    sync_file(staging / _DELETION_LIST)
    sync_folder(staging)
    try:
        staging.rename(directory / PENDING_DIRECTORY)
        sync_folder(directory)
        apply_pending_save(directory)
    finally:  # completes the replacement after KeyboardInterrupt or SystemExit
        apply_pending_save(directory)


def apply_pending_save(directory: Path) -> None:
    """Complete any pending replacement. It is idempotent. The caller holds the directory's lock."""
    if not has_pending_save(directory):
        return
    pending = directory / PENDING_DIRECTORY
    if (deletion_list := _check_inside(directory, f"{PENDING_DIRECTORY}/{_DELETION_LIST}")).exists():
        for name in _CONFIG, *json.loads(deletion_list.read_text()):
            _check_inside(directory, name).unlink(missing_ok=True)
            if "/" in name:
                with suppress(OSError):  # the subdirectory may hold other files
                    (directory / name).parent.rmdir()
        sync_folder(directory)
        deletion_list.unlink()
    for name in sorted(list_files(pending), key=lambda name: name == _CONFIG):
        (destination := _check_inside(directory, name)).parent.mkdir(exist_ok=True)
        _check_inside(pending, name).replace(destination)
    sync_folder(directory)
    shutil.rmtree(pending)


def recover_save(directory: Path) -> None:
    """Wait for a running replacement in `directory`, or complete one whose process was killed."""
    if has_pending_save(directory):
        with lock_output(directory, _ANY_DIRECTORY), explained_writing(directory):
            try:
                apply_pending_save(directory)
            except (ValueError, TypeError) as error:
                raise CheckpointError(f"{PENDING_DIRECTORY}/{_DELETION_LIST} is damaged") from error


def is_inside(directory: Path, name: str) -> bool:
    """Whether the relative path `name` stays in `directory` once its parent's symlinks are resolved."""
    return (directory / name).parent.resolve().is_relative_to(directory.resolve())


def _check_inside(directory: Path, name: str) -> Path:
    if not is_inside(directory, name):
        raise CheckpointError(f"the pending save names {name!r:.80}, which is outside {directory}")
    return directory / name

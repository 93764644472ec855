"""The one way to write a file: under a lock, whole or not at all, and only over mtmd's own of its kind."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from mtmd.errors import Error, brief
from mtmd.files import StrPath, exists

_WORK_FILE = re.compile(r"\.[0-9a-f]{32}\.(tmp|lock)")


@dataclass(frozen=True)
class Kind:
    """A kind of output, with the test of whether mtmd wrote what is at a path."""

    name: str
    is_ours: Callable[[Path], bool]
    error: type[Error] = Error
    is_folder: bool = False

    def describes(self, path: Path) -> bool:
        with suppress(Error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return (path.is_dir() if self.is_folder else path.is_file()) and self.is_ours(path)
        return False


INTERNAL = Kind("a regular file", lambda _: True)
"""For the files in a folder that is mtmd's own."""


@dataclass(frozen=True)
class Output:
    """A path that this process alone may write. `lock_output` makes one."""

    path: StrPath
    kind: Kind
    target: Path
    draft: Path


def check_output(path: StrPath, kind: Kind, reads: Collection[StrPath] = ()) -> None:
    """Refuse a path that must not be replaced. `reads` are the files that the same run reads."""
    if not exists(path):
        return
    target = Path(path)
    with explained_writing(path):
        if not (target.is_file() or (kind.is_folder and target.is_dir())):
            cause = "it is not a regular file"
        elif any(exists(source) and target.samefile(source) for source in reads):
            cause = "this run reads it"
        elif not kind.describes(target) and (kind.is_folder or target.stat().st_size):
            cause = f"it is not {kind.name}"
        elif not os.access(target, os.W_OK):
            cause = "it is read-only"
        else:
            return
    raise kind.error(f"{path}: not replaced, since {cause}; write to another name, or move it away")


@contextmanager
def lock_output(
    path: StrPath, kind: Kind, *, reads: Collection[StrPath] = (), if_busy: str | None = None
) -> Iterator[Output]:
    """Hold a path until the block ends. Another holder is waited for, unless `if_busy` names it."""
    target = Path(os.path.realpath(path))
    stem = hashlib.sha256(os.fsencode(target.name.lower())).hexdigest()[:32]
    # A folder's parent may be read-only, or on another disk.
    draft = (target if kind.is_folder and target.is_dir() else target.parent) / f".{stem}.tmp"
    with ExitStack() as stack:
        with explained_writing(path):
            draft.parent.stat()  # the lock would make a missing folder
            try:
                stack.enter_context(_reserved(draft, wait=if_busy is None))
            except Timeout as error:
                raise Error(f"{if_busy}; wait for it to end") from error
        check_output(path, kind, reads)
        yield Output(path, kind, target, draft)


@contextmanager
def replacing(output: Output, *companions: Output) -> Iterator[Path]:
    """Yield the draft, which takes the output's place if the block succeeds.

    Companions describe the output, so their old files go before it, and any drafts of theirs follow it.
    """
    with explained_writing(output.path):
        yield output.draft
        written = [output, *(each for each in companions if each.draft.exists())]
        for each in written:
            sync_file(each.draft)
            check_output(each.path, each.kind)  # it may have changed while the draft was written
            if each.target.exists():
                shutil.copymode(each.target, each.draft)
        for each in companions:
            each.target.unlink(missing_ok=True)
        for each in written:
            each.draft.replace(each.target)


@contextmanager
def write_whole(path: StrPath, kind: Kind, *, reads: Collection[StrPath] = ()) -> Iterator[Path]:
    """Claim a path, and yield the draft that replaces it."""
    with lock_output(path, kind, reads=reads) as output, replacing(output) as draft:
        yield draft


def remove_dead_drafts(folder: Path) -> None:
    """Remove what killed writers have left. It lists the folder, so it is for large, rare writes."""
    with suppress(OSError):
        for path in [path for path in folder.iterdir() if _WORK_FILE.fullmatch(path.name)]:
            with suppress(OSError), _reserved(path.with_suffix(".tmp"), wait=False):
                pass


@contextmanager
def _reserved(draft: Path, *, wait: bool) -> Iterator[None]:
    """Lock a draft's name, and leave neither it nor the lock behind. The lock ends with its process."""
    with FileLock(lock := draft.with_suffix(".lock"), blocking=wait):
        try:
            _remove(draft)
            yield
        finally:
            _remove(draft)
            _remove(lock)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a power cut, where the system has a way to."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def explained_writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot write: {brief(error)}") from error

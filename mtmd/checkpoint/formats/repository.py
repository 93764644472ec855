"""A model's files, in a local directory or on the Hugging Face hub."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Protocol

from mtmd.checkpoint.formats.adapter import Adapter
from mtmd.errors import CheckpointError
from mtmd.files import why_unreadable


class Repository(Protocol):
    @property
    def files(self) -> Collection[str]:
        """Relative paths, with forward slashes."""

    def fetch(self, file: str) -> Path:
        """Return the local path of `file`, after downloading it if necessary."""

    def fetch_tensors(self, file: str, prefixes: tuple[str, ...]) -> Path:
        """Like `fetch`, but the shard may omit the tensors whose names match none of `prefixes`."""


class LocalRepository:
    """A `Repository` in a local directory."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()  # a model may be saved from another working directory

    @cached_property
    def files(self) -> Collection[str]:
        try:
            paths = [*self._path.iterdir(), *self._path.glob("*/*.gguf")]
        except OSError as error:
            raise CheckpointError(why_unreadable(error)) from error
        return {path.relative_to(self._path).as_posix() for path in paths}

    def fetch(self, file: str) -> Path:
        path = self._path / validate_file_name(file)
        if not path.is_file():
            raise CheckpointError(f"the file {file} is missing")
        return path

    def fetch_tensors(self, file: str, prefixes: tuple[str, ...]) -> Path:
        return self.fetch(file)


class AdaptedRepository:
    """A `Repository` whose safetensors are read with an adapter merged."""

    def __init__(self, base: Repository, adapter: Adapter) -> None:
        self.files, self.fetch, self.fetch_tensors = base.files, base.fetch, base.fetch_tensors
        self.adapter = adapter


class SubdirectoryRepository:
    """A subdirectory of another `Repository`, with one single-file model."""

    files = "config.json", "model.safetensors"

    def __init__(self, parent: Repository, name: str) -> None:
        self._parent, self._name = parent, name

    def fetch(self, file: str) -> Path:
        return self._parent.fetch(f"{self._name}/{file}")

    def fetch_tensors(self, file: str, prefixes: tuple[str, ...]) -> Path:
        return self._parent.fetch_tensors(f"{self._name}/{file}", prefixes)


def validate_file_name(file: str) -> str:
    """Return `file` if it stays inside the model's directory, which a shard index does not guarantee."""
    if Path(file).anchor or ".." in Path(file).parts or not file.isprintable() or len(file) > 255:
        raise CheckpointError(f"the file name {file!r:.80} is not inside the model's directory")
    return file

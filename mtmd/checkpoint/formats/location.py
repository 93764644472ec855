"""Resolving a path or a hub name to the files of a tower or a text model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from mtmd.checkpoint.formats.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Adapter
from mtmd.checkpoint.formats.gguf_reader import GgufCheckpoint
from mtmd.checkpoint.formats.hub import HubRepository
from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.pending_save import recover_save
from mtmd.checkpoint.formats.repository import AdaptedRepository, LocalRepository, Repository
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint, read_json
from mtmd.errors import CheckpointError
from mtmd.files import StrPath, exists

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?")
_SPLIT_SUFFIX = re.compile(r"-(?P<part>\d{5})-of-(?P<parts>\d{5})\.gguf$")
_DRAFT_MODEL = re.compile(r"(mtp|dflash|eagle3|dspark)-[^/]*$")  # for speculative decoding
_TYPES_BY_PRECISION = ("F32", "BF16", "F16", "Q8_0")
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of a `CheckpointError` with the checkpoint's `name`."""
    try:
        yield
    except CheckpointError as error:
        raise error.about(name) from error.__cause__


@dataclass(frozen=True)
class Location:
    """A repository, and which of its files the user has named."""

    name: str
    repository: Repository
    file: str | None = None
    quant: str | None = None
    is_single_file: bool = False
    """Whether it is one local file. Its siblings may belong to other models, so they are not searched."""
    adapter: Adapter | None = None

    def with_adapter(self, adapter: Adapter | None) -> "Location":
        """The reader merges an adapter with transformers' names, and `CheckpointModel` one with mtmd's."""
        if adapter is None or adapter.has_mtmd_names:
            return replace(self, adapter=adapter)
        with prefix_errors(self.name):
            if self.is_gguf:
                raise CheckpointError(f"the adapter {adapter.name} needs its base in safetensors, not GGUF")
            adapter.validate_targets(SafetensorsCheckpoint(self.repository).names)
        return replace(self, repository=AdaptedRepository(self.repository, adapter), adapter=adapter)

    @property
    def is_gguf(self) -> bool:
        if self.file or self.quant:
            return True
        has_safetensors = any(file.endswith(".safetensors") for file in self.repository.files)
        return bool(self._list_gguf_files()) and not has_safetensors

    def open_tower(self, prefixes: tuple[str, ...] | None = None) -> Checkpoint:
        """Open the tower's checkpoint. With `prefixes`, only the matching tensors need to be downloaded."""
        if not self.is_gguf:
            return SafetensorsCheckpoint(self.repository, prefixes)
        file = self.file or self.find_mmproj_file()
        if file is None:
            raise CheckpointError("there is no vision tower here: no file is named *mmproj*.gguf")
        return GgufCheckpoint(*self._fetch_gguf_parts(file))

    def find_mmproj_file(self) -> str | None:
        """Return the repository's mmproj file of the highest precision."""
        gguf_files = [] if self.is_single_file else self._list_gguf_files()
        files = [file for file in gguf_files if "mmproj" in file.lower()]
        return _find_tagged_file(files, _TYPES_BY_PRECISION) or next(iter(files), None)

    def fetch_text_gguf(self) -> Path:
        """Fetch all parts of a GGUF text model, and return the path of the first."""
        return self.fetch_text_weights()[0]

    def fetch_text_weights(self) -> list[Path]:
        """Fetch the files that hold a text model's weights."""
        if self.is_gguf:
            return self._fetch_gguf_parts(self.file or self._choose_text_gguf())
        shards = set(SafetensorsCheckpoint(self.repository).shards.values())
        return [self.repository.fetch(shard) for shard in sorted(shards)]

    def read_token_embedding(self, name: str, token: str) -> Tensor | None:
        """Return the tower's tensor `name`, or else the text model's embedding of `token`, if any."""
        tower = self.open_tower((name,))
        if name in tower.names:
            return tower.read(name)
        table_name = next((stored for stored in tower.names if stored.endswith("embed_tokens.weight")), None)
        if table_name is None or (token_id := _find_added_token_id(self.repository, token)) is None:
            return None
        table = self.open_tower((table_name,)).read(table_name)
        return table[token_id].clone() if 0 <= token_id < len(table) else None

    def _fetch_gguf_parts(self, file: str) -> list[Path]:
        """Fetch a GGUF file, or all the parts of the split one that it belongs to."""
        if not (split := _SPLIT_SUFFIX.search(file)):
            return [self.repository.fetch(file)]
        stem, part_count = file[: split.start()], split["parts"]
        names = (f"{stem}-{part:05}-of-{part_count}.gguf" for part in range(1, max(1, int(part_count)) + 1))
        return [self.repository.fetch(name) for name in names]

    def _list_gguf_files(self) -> list[str]:
        return sorted(file for file in self.repository.files if file.endswith(".gguf"))

    def _choose_text_gguf(self) -> str:
        files = [file for file in self._list_gguf_files() if not re.search("mmproj|imatrix", file.lower())]
        files = [file for file in files if not _DRAFT_MODEL.search(file)] or files
        if self.quant:
            chosen = _find_tagged_file(files, (self.quant,))
        else:
            chosen = _find_tagged_file(files, _DEFAULT_QUANTS) or next(iter(files), None)
        if chosen is None:
            requested = f"{self.quant} text model" if self.quant else "text model"
            available = ", ".join(self._list_gguf_files()) or "no GGUF files"
            raise CheckpointError(f"there is no {requested} among: {available}")
        return chosen


def resolve_location(source: StrPath, revision: str | None = None) -> Location:
    """Resolve `source`. An existing path takes precedence over a hub name."""
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"a model is a path or a hub name, not a {type(source).__name__}")
    name = os.fsdecode(source)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  # Path.expanduser raises for an unknown user
    with prefix_errors(name or "''"):
        if name and exists(path):
            if path.is_dir():
                recover_save(path)
                return Location(name, LocalRepository(path))
            if path.suffix in (".safetensors", ".json"):
                raise CheckpointError("pass the checkpoint's directory, not a file in it")
            return Location(name, LocalRepository(path.parent), path.name, is_single_file=True)
        match = _HUB_NAME.fullmatch(name) if isinstance(source, str) else None
        if match is None or match["repo"].endswith(".gguf") or exists(match["repo"]):
            raise CheckpointError("no such file or directory")
        return Location(name, HubRepository(match["repo"], revision), match["file"], match["quant"])


def open_adapter(source: StrPath) -> Adapter:
    location = resolve_location(source)
    with prefix_errors(location.name):
        if location.is_gguf:
            raise CheckpointError("lora must be a PEFT directory; merge a GGUF one with llama-export-lora")
        for file in sorted({ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE}.difference(location.repository.files)):
            raise CheckpointError(f"this is not a PEFT adapter, since it has no {file}")
        settings = read_json(location.repository, ADAPTER_CONFIG_FILE)
        return Adapter(location.name, settings, location.repository.fetch(ADAPTER_WEIGHTS_FILE))


def _find_added_token_id(repository: Repository, token: str) -> int | None:
    added = read_json(repository, "tokenizer.json", required=False).get("added_tokens")
    entries = (entry for entry in added if isinstance(entry, dict)) if isinstance(added, list) else ()
    token_id = next((entry.get("id") for entry in entries if entry.get("content") == token), None)
    return token_id if isinstance(token_id, int) else None


def _find_tagged_file(files: list[str], tags: tuple[str, ...]) -> str | None:
    """Return the first file with the earliest of `tags`. Only full tags match, so F16 does not match BF16."""
    patterns = (re.compile(rf"(^|[-_./]){re.escape(tag)}[-.]", re.IGNORECASE) for tag in tags)
    return next((file for pattern in patterns for file in files if pattern.search(file)), None)

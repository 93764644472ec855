"""A transformers checkpoint's JSON files and shards. A shard is opened only when its tensors are used."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtmd.checkpoint.formats.adapter import ADAPTER_CONFIG_FILE
from mtmd.checkpoint.formats.interface import CheckpointFormat, Settings, build_missing_error
from mtmd.checkpoint.formats.repository import AdaptedRepository, Repository
from mtmd.errors import CheckpointError, Hint, brief
from mtmd.files import failed_download

INDEX_FILE, WEIGHTS_FILE = "model.safetensors.index.json", "model.safetensors"
PROCESSORS = {"preprocessor": "image_processor", "video_preprocessor": "video_processor"}
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")


class SafetensorsCheckpoint:
    """Settings are config.json's keys, and the processors' under `preprocessor.` and `video_preprocessor.`.

    In `settings.tree`, a processor that has no file is None.
    With `prefixes`, a download may omit the tensors whose names match none of them.
    With `mapped`, tensors are memory-mapped, so only the pages that are accessed are read.
    """

    format: CheckpointFormat = "safetensors"

    def __init__(
        self, repository: Repository, prefixes: tuple[str, ...] | None = None, *, mapped: bool = False
    ) -> None:
        self._repository, self._prefixes, self._mapped = repository, prefixes, mapped
        self._open_shards: dict[str, Any] = {}
        self._opened_versions: dict[str, tuple[Path, os.stat_result]] = {}
        if "config.json" not in repository.files and ADAPTER_CONFIG_FILE in repository.files:
            base = read_json(repository, ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
            raise CheckpointError(
                f"this is a LoRA adapter{f' for {base!s:.200}' if base else ''}, and not a model",
                Hint("pass its base as the model, and this as {}", "lora"),
            )
        self.adapter = repository.adapter if isinstance(repository, AdaptedRepository) else None
        config = read_json(repository, "config.json")
        self.directory = repository.fetch("config.json").parent
        processor = read_json(repository, "processor_config.json", required=False)
        for key, section in PROCESSORS.items():
            file = f"{key}_config.json"
            has_file = file in repository.files
            config[key] = processor.get(section) or (read_json(repository, file) if has_file else None)
        if config["preprocessor"] is None and "image_mean" in processor:  # DeepSeek's layout
            config["preprocessor"] = processor
        self.settings = Settings.from_tree(config)

    @property
    def names(self) -> Collection[str]:
        return self.shards.keys()

    def get_shape(self, name: str) -> tuple[int, ...]:
        with self._open_tensor_shard(name) as shard:
            return tuple(shard.get_slice(name).get_shape())

    def get_stored_dtype(self, name: str) -> str:
        """Return the dtype that `read` returns, which is F32 if an adapter is merged into the tensor."""
        with self._open_tensor_shard(name) as shard:
            dtype = str(shard.get_slice(name).get_dtype())
        return "F32" if dtype in FLOAT_TYPES and self.adapter and self.adapter.has_target(name) else dtype

    def read(self, name: str) -> Tensor:
        if (dtype := self.get_stored_dtype(name)) not in FLOAT_TYPES:
            raise CheckpointError(f"the tensor {name} is {dtype}; safetensors towers must be unquantised")
        return self.read_any_dtype(name)

    def read_any_dtype(self, name: str) -> Tensor:
        with self._open_tensor_shard(name) as shard:
            self._check_unmodified(self.shards[name])
            tensor: Tensor = shard.get_tensor(name)
        if self.adapter and self.adapter.has_target(name) and self.get_stored_dtype(name) not in FLOAT_TYPES:
            raise CheckpointError(f"the tensor {name} is quantised, so no adapter can be merged into it")
        return self.adapter.merge(name, tensor) if self.adapter else tensor

    @cached_property
    def shards(self) -> dict[str, str]:
        """The file name of each tensor."""
        if INDEX_FILE in self._repository.files:
            shards = read_json(self._repository, INDEX_FILE).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
                raise CheckpointError(f"{INDEX_FILE} has no valid weight_map")
            return shards
        if WEIGHTS_FILE not in self._repository.files:
            raise CheckpointError(
                f"there is no {WEIGHTS_FILE} or {INDEX_FILE}; pickled weights are never loaded"
            )
        with self._open_shard(WEIGHTS_FILE) as shard:
            return dict.fromkeys(shard.keys(), WEIGHTS_FILE)

    def _check_unmodified(self, file: str) -> None:
        """An open shard survives deletion and replacement by rename, but not a write in place."""
        path, opened = self._opened_versions[file]
        with suppress(FileNotFoundError):
            current = path.stat()
            if os.path.samestat(current, opened) and current.st_mtime_ns != opened.st_mtime_ns:
                raise CheckpointError(f"{file} has changed since it was opened; load it again")

    @contextmanager
    def _open_tensor_shard(self, name: str) -> Iterator[Any]:
        if name not in self.shards:
            raise build_missing_error(name)
        with self._open_shard(self.shards[name]) as shard:
            yield shard

    @contextmanager
    def _open_shard(self, file: str) -> Iterator[Any]:
        try:
            if file not in self._open_shards:
                repository, prefixes = self._repository, self._prefixes
                path = repository.fetch_tensors(file, prefixes) if prefixes else repository.fetch(file)
                with path.open("rb") as stream:
                    if cause := failed_download(stream.read(64)):
                        raise CheckpointError(f"{file}: {cause}")
                self._opened_versions[file] = path, path.stat()
                self._open_shards[file] = safe_open(path, "pt", backend="mmap" if self._mapped else "pread")
            yield self._open_shards[file]
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file} is truncated or damaged: {brief(error)}") from error


def read_json(repository: Repository, file: str, *, required: bool = True) -> dict[str, Any]:
    if not required and file not in repository.files:
        return {}
    try:
        data = repository.fetch(file).read_bytes()
        if cause := failed_download(data[:64]):
            raise CheckpointError(f"{file}: {cause}")
        content = json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {brief(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} is damaged: it is not a JSON object")
    return content

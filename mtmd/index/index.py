"""A folder of embeddings as it stood when it was opened: its items by number."""

import os
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mtmd.embedding.embedding import Embedding, restored
from mtmd.embedding.storage import DAMAGE
from mtmd.errors import Hint, MediaError
from mtmd.files import exists, split_page
from mtmd.index import slots
from mtmd.index.catalogue import Catalogue, digest_up_to, explained_shard
from mtmd.index.manifest import Manifest
from mtmd.index.places import path_in
from mtmd.jobs.journal.inputs import canonicalize_path
from mtmd.tasks.retrieval.vectors import VectorBlock, Vectors


class Index:
    """It holds no open file, so threads and a data loader's workers can share it."""

    def __init__(self, folder: Path) -> None:
        self.manifest, self.catalogue = Manifest.read(folder), Catalogue.read(folder)
        self.folder, self.names = folder.absolute(), self.catalogue.names
        self.home, self.text_ids = os.path.realpath(folder), self.catalogue.text_ids

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(Index, name)}  # no caches

    @property
    def pool(self) -> str:
        if not (pool := self.manifest.settings["pool"]):
            raise MediaError(
                f"{self.folder} holds every token, and not one vector an item",
                Hint("embed into a new folder with the default model"),
                Hint("with {}", "pool", "mean"),
            )
        return str(pool)

    @cached_property
    def vectors(self) -> Vectors:
        is_mean, blocks = self.pool == "mean", self._blocks
        vectors = Vectors(blocks, blocks[0].values.shape[1] if blocks else 0)
        return vectors.center_on_mean() if is_mean else vectors

    @cached_property
    def moments(self) -> Vectors:
        """A vector for each shot of each video."""
        return Vectors(self.catalogue.moment_blocks(self._blocks), self.vectors.width, self.vectors.center)

    @cached_property
    def owners(self) -> Tensor:
        """Each moment's video."""
        return torch.repeat_interleave(self.catalogue.moments)

    def number_of(self, name: str) -> int | None:
        """A file is stored under one spelling of its path, and found by any."""
        if name in self._by_name or not exists(split_page(name)[0]):
            return self._by_name.get(name)
        return self._by_place.get(canonicalize_path(name))

    def entry(self, number: int) -> Any:
        """Read an item's line."""
        try:
            [entry] = slots.entries_at(self.folder, [int(self.catalogue.offsets[number])])
            if entry["name"] == self.names[number]:
                return entry
        except DAMAGE:
            pass
        raise self._rewritten()

    def entries(self, numbers: Sequence[int] | slice = slice(None)) -> Iterator[Any]:
        return slots.entries_at(self.folder, self._unchanged_catalogue().offsets[numbers].tolist())

    def place_in(self, entry: Any) -> str:
        """Return what opens a line's item from any working directory."""
        return f"{path_in(entry, self.home)}{entry['name'].removeprefix(entry['file'])}"

    def places(self) -> Iterator[str]:
        return map(self.place_in, self.entries())

    def embedding(self, number: int) -> Embedding:
        entry, manifest = self.entry(number), self.manifest
        about = {"model": manifest.model, "pool": manifest.settings["pool"], "lineage": manifest.lineage}
        values = self._stored(entry)
        with explained_shard(self.folder / entry["shard"], entry["name"]):
            return restored(values, about | {"layout": entry["layout"]})

    def vector_of(self, number: int, second: float | None = None) -> Tensor:
        """Return an item's vector, or that of a video's shot at a second."""
        seconds = (entry := self.entry(number)).get("moments")
        if second is None or not seconds:
            return self._stored(entry)[0].float()
        return self.shots_of(entry)[max(0, bisect(seconds, second) - 1)]

    def shots_of(self, entry: Any) -> Tensor:
        return self._stored(entry, slots.MOMENTS).float()

    def warm_up(self) -> None:
        """Do now what the first search would have to."""
        for vectors in (self.vectors, self.moments):
            vectors.warm_up()

    @cached_property
    def _blocks(self) -> list[VectorBlock]:
        return self._unchanged_catalogue().blocks(self.folder)

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _by_place(self) -> dict[str, int]:
        """After a merge, a path may have several contents. The newest has the shortest name."""
        by_name_length = sorted(enumerate(self.places()), key=lambda item: -len(self.names[item[0]]))
        return {place: number for number, place in by_name_length}

    def _stored(self, entry: Any, ending: str = "") -> Tensor:
        shard = self.folder / entry["shard"]
        with explained_shard(shard, entry["name"]), safe_open(shard, "pt", backend="pread") as file:
            values: Tensor = file.get_tensor(entry["key"] + ending)
        return values

    def _unchanged_catalogue(self) -> Catalogue:
        if digest_up_to(self.folder, self.catalogue.end) != self.catalogue.digest:
            raise self._rewritten()
        return self.catalogue

    def _rewritten(self) -> MediaError:
        return MediaError(f"{self.folder}: the index has been rewritten; open the folder again")

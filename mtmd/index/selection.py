"""The items of several folders that make one table."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mtmd.index import manifest
from mtmd.index.index import Index
from mtmd.output import explained_writing


class Part(NamedTuple):
    source: Index
    wanted: Collection[str] | None = None
    """The names to take, in order. None is all."""


class Item(NamedTuple):
    name: str
    source: Index
    number: int


def selected(parts: Sequence[Part]) -> list[Item]:
    """Return each content of a path once. A path keeps its first name, for its last content.

    Its earlier contents are named by path and digest. Of two paths with one name, the later goes by its path.
    """
    items, seen = dict[str, Item](), dict[str, tuple[str, str | None]]()
    for index, requested in parts:
        parts[0].source.manifest.refuse_other(index.manifest, ignoring=manifest.STORAGE)
        _ = index.pool  # which rejects an index of tokens
        numbers = {name: number for number, name in enumerate(index.names)}
        entries = index.entries() if len(parts) > 1 else ()
        identities = [(index.place_in(entry), entry.get("digest")) for entry in entries]
        for name in filter(numbers.__contains__, index.names if requested is None else requested):
            is_alias = "?digest=" in name or not identities
            path, digest = (name, None) if is_alias else identities[numbers[name]]
            unique_name, earlier_digest = seen.get(path, (path if name in items else name, digest))
            if digest and earlier_digest not in (digest, None):
                file, marker, page = path.partition("#page=")
                alias = f"{file}?digest={earlier_digest:.8}{marker}{page}"
                items[alias] = items[unique_name]._replace(name=alias)
            seen[path] = unique_name, digest
            items[unique_name] = Item(unique_name, index, numbers[name])
    return list(items.values())


def vectors_of(items: Sequence[Item]) -> Tensor:
    vectors = torch.empty(len(items), items[0].source.vectors.width)
    for index in {each.source for each in items}:
        rows = [row for row, each in enumerate(items) if each.source is index]
        vectors[rows] = index.vectors.gather(torch.tensor([items[row].number for row in rows]))
    return vectors


def remove_folder(folder: Path) -> None:
    """Remove a folder of embeddings. Its manifest goes first, so that no run goes on from a rest."""
    with explained_writing(folder):
        (folder / manifest.FILE).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)

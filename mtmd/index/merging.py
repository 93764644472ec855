"""Several folders of one model into one, by copying their shards.

The shards go first, and the index is then replaced in one step, so a kill leaves the folder as it was.
Each line is parsed once, and then waits on disk. Only its name and a few hashes stay in memory.
"""

import json
import shutil
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, compress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mtmd.index import catalogue, slots
from mtmd.index.catalogue import Catalogue, explained_shard
from mtmd.index.index import Index
from mtmd.index.places import relocate_entry
from mtmd.index.words import FullTextIndex
from mtmd.index.writer import Writer, open_writer
from mtmd.jobs.journal.inputs import rename_entry
from mtmd.output import INTERNAL, explained_writing, sync_folder, write_whole

Marks = NDArray[np.bool_]
_LINE = np.dtype([*((key, "i8") for key in ("file", "path", "status", "digest", "page")), ("time", "f8")])


class Merged(NamedTuple):
    added: int
    repeated: int
    """Items that another index has too, with the same path and content."""


def merge(indexes: Sequence[Index], folder: Path) -> Merged:
    """Add the indexes' items to a folder, which may be new. Each content of a path is kept once."""
    with open_writer(folder) as writer, explained_writing(folder), TemporaryFile(dir=folder) as waiting:
        others = list({index.home: index for index in indexes if index.home != writer.home}.values())
        like = writer.manifest or indexes[0].manifest
        for index in others:
            like.refuse_other(index.manifest, ignoring=["precision"])
        if writer.manifest is None:
            like.write(folder)
        sources, names = [own := Index(folder), *others], list[str]()
        counts = (max(each.catalogue.shards.tolist(), default=-1) + 1 for each in others)
        firsts = [0, *accumulate(counts, initial=writer.next_shard)]
        keys = chain(
            *(_carried(*each, writer.home, waiting, names) for each in zip(sources, firsts, strict=False))
        )
        is_kept, is_taken, is_superseded = _classify_lines(np.fromiter(keys, _LINE))
        if added := int(is_kept[len(own.names) :].sum()):
            kept = torch.from_numpy(is_kept).split([len(each.names) for each in sources])
            for source, first, wanted in list(zip(sources, firsts, kept, strict=False))[1:]:
                _copy(writer, source, source.catalogue.shards[wanted].unique().tolist(), first)
            waiting.seek(0)
            offsets = array("q", [0])
            lines = _iter_lines(waiting, is_kept, is_taken, is_superseded, names, offsets)
            writer.journal.rewrite(writer.output, lines)
            found = _catalogue(sources, firsts, is_kept, names, offsets, folder)
            catalogue.refresh_catalogue(folder, is_pooled=bool(like.settings["pool"]), current=found)
            writer.words.keep_only(set(found.text_ids.unique().tolist()))
    return Merged(added, len(is_kept) - len(own.names) - added)


def _carried(
    source: Index, first_shard: int, home: str, waiting: IO[bytes], names: list[str]
) -> Iterator[tuple[int, int, int, int, int, float]]:
    """Write each line as its new folder needs it, and yield what tells it from the others."""
    for name, stored in zip(source.names, source.entries(), strict=True):
        entry = relocate_entry(stored, source.home)
        entry["shard"] = slots.shard_name(first_shard + slots.shard_number(entry["shard"]))
        entry |= {"folder": home} if "folder" in entry else {}
        waiting.write(json.dumps(entry).encode() + b"\n")
        names.append(name if entry is stored else entry["name"])
        size_and_mtime = entry["size"], float(entry["mtime_ns"])
        # A line of version 1 has no path, so only an equal name, size and time identify its file.
        path = entry.get("path") or (entry["file"], size_and_mtime)
        yield (
            hash(entry["file"]),
            hash(path),
            hash((path, size_and_mtime)),
            hash((path, entry["digest"])) if "digest" in entry else 0,
            hash(names[-1].removeprefix(entry["file"])),
            entry["mtime_ns"],
        )


def _classify_lines(lines: NDArray[Any]) -> tuple[Marks, Marks, Marks]:
    """Return whether each line is kept, has another path's name, and has a path with newer content."""
    in_order, newest_first = np.arange(len(lines)), np.argsort(-lines["time"], kind="stable")
    # A line without a digest has that of any line with its path, size and time.
    digests_first = np.argsort(lines["digest"] == 0, kind="stable")
    inherited_digests = lines["digest"][_first_alike(lines["status"], digests_first)]
    digests = np.where(lines["digest"], lines["digest"], inherited_digests)
    contents = np.where(digests, digests, lines["status"])
    is_kept = _first_alike(contents ^ lines["page"], in_order) == in_order
    is_taken = lines["path"] != lines["path"][_first_alike(lines["file"], in_order)]
    return is_kept, is_taken, contents != contents[_first_alike(lines["path"], newest_first)]


def _first_alike(keys: NDArray[np.int64], order: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return for each key the first place in `order` that has the same."""
    unique, firsts = np.unique(keys[order], return_index=True)
    return order[firsts][np.searchsorted(unique, keys)]


def _copy(writer: Writer, source: Index, shards: list[int], first: int) -> None:
    writer.words.merge_index(FullTextIndex(source.folder))
    for number in shards:
        with explained_shard(shard := source.folder / slots.shard_name(number)), shard.open("rb") as file:
            catalogue.check_whole(file)
        with write_whole(writer.folder / slots.shard_name(first + number), INTERNAL) as draft:
            shutil.copyfile(shard, draft)
    sync_folder(writer.folder)


def _iter_lines(
    waiting: IO[bytes],
    is_kept: Marks,
    is_taken: Marks,
    is_superseded: Marks,
    names: list[str],
    offsets: "array[int]",
) -> Iterator[bytes]:
    """A file whose name is taken is named by its path, and if that is not unique, by its digest too."""
    for number, line in compress(enumerate(waiting), is_kept.tolist()):
        if is_taken[number] or is_superseded[number]:
            entry = json.loads(line)
            file = entry.get("path") or entry["file"]
            if is_superseded[number] or "path" not in entry:
                digest = entry.get("digest")
                file += f"?digest={digest[:8]}" if digest else f"?mtime_ns={entry['mtime_ns']}"
            entry = rename_entry(entry, file)
            names[number], line = entry["name"], json.dumps(entry).encode() + b"\n"
        offsets.append(offsets[-1] + len(line))
        yield line[:-1]


def _catalogue(
    sources: Sequence[Index],
    firsts: Sequence[int],
    is_kept: Marks,
    names: list[str],
    offsets: "array[int]",
    folder: Path,
) -> Catalogue:
    """Join the sources' own, which saves parsing the new index."""
    parts, end, kept = [source.catalogue for source in sources], offsets[-1], torch.from_numpy(is_kept)
    shards = torch.cat([part.shards + first for part, first in zip(parts, firsts, strict=False)])[kept]
    keys, moments, text_ids = (
        torch.cat([getattr(part, name) for part in parts])[kept] for name in ("keys", "moments", "text_ids")
    )
    starts, digest = torch.from_numpy(np.array(offsets[:-1])), catalogue.digest_up_to(folder, end)
    return Catalogue(list(compress(names, is_kept)), starts, shards, keys, moments, text_ids, end, digest)

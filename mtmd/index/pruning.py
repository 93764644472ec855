"""`mtmd embed --prune`: forgetting deleted files, and freeing the room of values that no longer count.

Shards are copied one at a time, so it needs room for one. Each is named in the index before its original
goes, so a kill leaves at most a spare shard, which the next pruning deletes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from mtmd.embedding.storage import read_header
from mtmd.files import is_url
from mtmd.index import catalogue, slots
from mtmd.index.places import path_in
from mtmd.index.slots import Slot
from mtmd.index.writer import Writer
from mtmd.jobs.journal.file_tracking import classify_missing
from mtmd.jobs.journal.state import Record
from mtmd.output import explained_writing


class Pruned(NamedTuple):
    forgotten: int = 0
    out_of_reach: int = 0
    """Items that are kept, though their files are not there: their disk may not be mounted."""
    freed_bytes: int = 0

    def after(self, earlier: "Pruned") -> "Pruned":
        forgotten, freed_bytes = earlier.forgotten + self.forgotten, earlier.freed_bytes + self.freed_bytes
        return Pruned(forgotten, self.out_of_reach, freed_bytes)


def prune(writer: Writer, inputs: Collection[str]) -> Pruned:
    with explained_writing(writer.folder):
        before, count = _shard_bytes(writer.folder), len(writer.get_records())
        entries = (entry for entry in writer.read_entries(writer.get_records()) if not is_url(entry["file"]))
        paths = {entry["file"]: path_in(entry, writer.home) for entry in entries}
        deleted, out_of_reach = classify_missing(paths, inputs)
        stored = {name: r for name, r in writer.get_records().items() if writer.is_final(r.summary)}
        kept = {name: each for name, each in stored.items() if each.file not in deleted}
        _delete_unused_shards(writer)  # which may make the room for all else
        if len(kept) != writer.line_count:
            (writer.folder / catalogue.FILE).unlink(missing_ok=True)
            writer.rewrite(writer.read_entries(kept))
            _delete_unused_shards(writer)
        if sum(_compacted(writer, shard, records) for shard, records in _by_shard(writer)):
            writer.rewrite(writer.read_entries(writer.get_records()))
        writer.words.keep_only({each.summary.text_id for each in writer.get_records().values()})
        unreached = sum(each.file in out_of_reach for each in writer.get_records().values())
        return Pruned(count - len(writer.get_records()), unreached, before - _shard_bytes(writer.folder))


def _by_shard(writer: Writer) -> Iterator[tuple[int, list[Record[Slot]]]]:
    """Yield each shard with its lines. The emptiest come first, as they free most."""
    records = defaultdict[int, list[Record[Slot]]](list)
    for record in writer.get_records().values():
        records[record.summary.shard].append(record)
    yield from sorted(records.items(), key=lambda shard: len(shard[1]))


def _compacted(writer: Writer, number: int, records: list[Record[Slot]]) -> bool:
    shard = writer.folder / slots.shard_name(number)
    with catalogue.explained_shard(shard):
        with shard.open("rb") as file:
            if read_header(file)[0].keys() == {key for each in records for key in each.summary.keys}:
                return False
        entries = list(slots.entries_at(writer.folder, (each.offset for each in records)))
        with safe_open(shard, "pt", backend="pread") as old:
            tensors = [list(map(old.get_tensor, each.summary.keys)) for each in records]
    writer.write_shard(entries, [[(values, values.dtype) for values in own] for own in tensors])
    shard.unlink()
    return True


def _delete_unused_shards(writer: Writer) -> None:
    used = {record.summary.shard for record in writer.get_records().values()}
    for number, path in slots.shards_in(writer.folder).items():
        if number not in used:
            path.unlink()


def _shard_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in slots.shards_in(folder).values())

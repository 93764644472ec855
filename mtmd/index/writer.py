"""Adding to a folder of embeddings so that a kill at any moment loses only what was not yet reported."""

import base64
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtmd.embedding.layout_json import layout_to_json
from mtmd.embedding.storage import DTYPES, write_tensors
from mtmd.errors import Error
from mtmd.formats import INDEX_FORMAT
from mtmd.index import manifest, slots
from mtmd.index.indexer import Details, Indexed
from mtmd.index.manifest import Manifest
from mtmd.index.places import relocate_entry
from mtmd.index.slots import Slot, Slots
from mtmd.index.words import FullTextIndex, id_of
from mtmd.jobs.journal.inputs import JobInput
from mtmd.jobs.journal.state import Entry, JobStore
from mtmd.output import (
    INTERNAL,
    Output,
    explained_writing,
    lock_output,
    remove_dead_drafts,
    sync_folder,
    write_whole,
)

_SHARD_BYTES, _SHARD_ITEMS = 2**27, 1024
_SOONEST_SECONDS, _LATEST_SECONDS = 1, 60


@contextmanager
def open_writer(folder: Path) -> Iterator["Writer"]:
    """Whoever holds the index holds the folder."""
    with explained_writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()}
        if manifest.FILE not in names and any(not n.startswith(".") and n != "lost+found" for n in names):
            raise Error(f"{folder} holds other files, and no {manifest.FILE}; give a new or empty folder")
    if_busy = f"{folder}: another mtmd embed is writing here"
    with lock_output(folder / slots.FILE, INTERNAL, if_busy=if_busy) as output:
        remove_dead_drafts(folder)
        yield Writer(folder, output)


Tensors = list[tuple[Tensor, torch.dtype]]
"""An item's values and any moments, each with the type to store it in."""


class Writer(Slots, JobStore[Slot, Indexed]):
    """Gathers embeddings into shards, and names them in the index once they are on disk."""

    stored_format = INDEX_FORMAT

    def __init__(self, folder: Path, output: Output) -> None:
        found = Manifest.read(folder) if (folder / manifest.FILE).exists() else None
        super().__init__(folder)
        self.manifest = found if self.line_count else None  # a run that stored nothing has decided nothing
        self.home, self.words = os.path.realpath(folder), FullTextIndex(folder)
        self.output, self._dtype, self._text_ids = output, torch.float32, {0, *self.words.ids()}
        with explained_writing(folder):
            self.shards = set(slots.shards_in(folder))
        self._waiting: list[tuple[dict[str, Any], Tensors, str]] = []
        self._waiting_bytes = 0
        self._started = self._committed = time.monotonic()

    def read_journal(self) -> None:
        self.homes: set[str] = set()
        """Where the folder was when its lines were written."""
        super().read_journal()

    def agree(self, wanted: Manifest) -> None:
        """Refuse a folder that was made in another way, or mark a new one."""
        self._dtype = DTYPES[wanted.settings["dtype"]]
        if self.manifest is None:
            wanted.write(self.folder)
        else:
            self.manifest.refuse_other(wanted)
            origin = {name: getattr(wanted, name) for name in manifest.ORIGIN_FIELDS}
            now = replace(self.manifest, **origin)
            if now != self.manifest or self.manifest.version < INDEX_FORMAT.version:
                now.write(self.folder)

    def is_done(self, item: JobInput) -> bool:
        """A line of an earlier release has its values, but lacks its details."""
        if not self.has_result(item) or not (record := self._records[item.name]).version.digest:
            return False
        return record.summary.text_id in self._text_ids

    def is_final(self, summary: Slot) -> bool:
        return summary.shard in self.shards

    def retire_other_content(self, item: JobInput) -> bool:
        if has_changed := super().retire_other_content(item):
            self.append_entries([self.describe_input(item) | {"name": item.file, "shard": None}])
        return has_changed

    def add_result(self, item: JobInput, result: Indexed) -> None:
        (embedding, details), dtype = result, self._dtype
        values = [each for each in (embedding.values, details.moments) if each is not None]
        # A large one is narrowed as it is written, and a small one now, so that it waits in less room.
        values = [each if each.nbytes >= _SHARD_BYTES // 4 else each.to(dtype) for each in values]
        entry = self.describe_input(item) | {"layout": layout_to_json(embedding.layout)}
        self._waiting.append((entry | _keys_of(details), [(each, dtype) for each in values], details.text))
        self._waiting_bytes += sum(each.nbytes for each in values)
        now = time.monotonic()
        # A kill then costs a tenth of the work at most, and a long run still makes few shards.
        patience = min(max((now - self._started) / 10, _SOONEST_SECONDS), _LATEST_SECONDS)
        is_full = self._waiting_bytes >= _SHARD_BYTES or len(self._waiting) >= _SHARD_ITEMS
        if is_full or now - self._committed >= patience:
            self.commit()

    def add_details(self, details_by_item: Mapping[JobInput, Details]) -> None:
        """Complete the lines of items whose values are stored."""
        self.words.add(details.text for details in details_by_item.values())
        entries = self.read_entries(self.get_records(item.name for item in details_by_item))
        self.append_entries(
            entry | self.describe_input(item) | _keys_of(details)
            for entry, (item, details) in zip(entries, details_by_item.items(), strict=True)
        )

    def describe_input(self, item: JobInput) -> Entry:
        entry = item.to_entry(item.source)
        return entry | {"folder": self.home} if "path" in entry else entry

    def relink_entry(self, entry: Entry, item: JobInput) -> Entry:
        """A line gets its digest only with its details, since its absence marks those as missing."""
        relinked = super().relink_entry(entry, item)
        if "digest" not in entry:
            relinked.pop("digest", None)
        return relinked

    def store_relinked(self, entries: Sequence[Entry], renamed_files: Collection[str]) -> None:
        tombstones = ({"name": f, "file": f, "size": 0, "mtime_ns": 0, "shard": None} for f in renamed_files)
        self.append_entries([*entries, *tombstones])
        # On a file system whose inode numbers change with each mount, every run relinks every line.
        if len(entries) > _SHARD_ITEMS and self.line_count > 2 * len(records := self.get_records()):
            self.rewrite(self.read_entries(records))

    def relocate_entries(self) -> None:
        """If the index has moved, rewrite its lines with their files' present paths."""
        if self.homes - {self.home}:
            self.rewrite(relocate_entry(entry, self.home) for entry in self.read_entries(self.get_records()))

    def commit(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            entries, tensors, texts = zip(*waiting, strict=True)
            self.words.add(texts)
            self.write_shard(entries, tensors)
            self.stored_count, self._committed = self.stored_count + len(waiting), time.monotonic()

    def write_shard(self, entries: Sequence[dict[str, Any]], tensors: Sequence[Tensors]) -> None:
        """Write a shard, and then the lines that name it. A shard that no line names is overwritten later."""
        self.shards.add(self.next_shard)
        shard = slots.shard_name(self.next_shard)
        named = {
            f"{key}{ending}": tensor
            for key, own in enumerate(tensors)
            for ending, tensor in zip(("", slots.MOMENTS), own, strict=False)
        }
        with write_whole(self.folder / shard, INTERNAL) as draft, draft.open("wb") as file:
            write_tensors(file, named)
        sync_folder(self.folder)
        self.append_entries([entry | {"shard": shard, "key": str(key)} for key, entry in enumerate(entries)])

    def rewrite(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self.journal.rewrite(self.output, (json.dumps(entry).encode() for entry in entries))
        self.read_journal()

    def _summarize_entry(self, entry: Entry) -> Slot | None:
        if (slot := super()._summarize_entry(entry)) and "folder" in entry:
            self.homes.add(entry["folder"])
        return slot


def _keys_of(details: Details) -> dict[str, Any]:
    keys = {
        "sketch": base64.b64encode(details.sketch).decode(),
        "words": details.text and id_of(details.text),
        "moments": details.seconds,
    }
    return {key: value for key, value in keys.items() if value}

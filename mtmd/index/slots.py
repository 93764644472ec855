"""A folder's index: one line of JSON for each embedding, which is only appended to, or replaced whole."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mtmd.jobs.journal.journal import Journal
from mtmd.jobs.journal.state import Entry, JobState

FILE, MOMENTS = "index.jsonl", ".moments"
_SHARD = re.compile(r"shard-([0-9]{6,12})\.safetensors")


class Slot(NamedTuple):
    """Where an embedding's values lie."""

    shard: int
    key: int
    moments: int
    """How many rows follow them, for a video's shots."""
    text_id: int
    """Of its page's words, or 0."""

    @property
    def keys(self) -> list[str]:
        """Its tensors in the shard."""
        return [str(self.key), f"{self.key}{MOMENTS}"][: 2 if self.moments else 1]


class Slots(JobState[Slot]):
    damaged_line_message = "is damaged; delete that line, and run mtmd embed again"

    def __init__(self, folder: Path) -> None:
        self.folder, self.next_shard = folder, 0
        super().__init__(folder / FILE)

    def _summarize_entry(self, entry: Entry) -> Slot | None:
        if not entry["shard"]:
            return None
        moments, text_id = len(entry.get("moments", ())), int(entry.get("words", 0))
        slot = Slot(shard_number(entry["shard"]), int(entry["key"]), moments, text_id)
        self.next_shard = max(self.next_shard, slot.shard + 1)
        return slot


def shard_name(number: int) -> str:
    return f"shard-{number:06}.safetensors"


@lru_cache(maxsize=64)
def shard_number(name: str) -> int:
    if not (match := _SHARD.fullmatch(name)):
        raise ValueError(name)
    return int(match[1])


def shards_in(folder: Path) -> dict[int, Path]:
    return {shard_number(path.name): path for path in folder.iterdir() if _SHARD.fullmatch(path.name)}


def entries_at(folder: Path, offsets: Iterable[int]) -> Iterator[Any]:
    return (json.loads(line.decode()) for line in Journal(folder / FILE).read_lines_at(offsets))

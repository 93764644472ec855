"""Where each embedding of a folder lies. A large folder keeps this in a file, as its index parses slowly."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from mtmd.embedding.storage import DAMAGE, TYPE_NAMES, read_header, write_tensors
from mtmd.errors import MediaError, brief
from mtmd.index import slots
from mtmd.output import INTERNAL, write_whole
from mtmd.tasks.retrieval.vectors import VectorBlock

FILE, _VERSION = "catalogue.safetensors", "2"
_LEAST_INDEX_BYTES = 2**22  # about 10,000 lines
_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


@dataclass(frozen=True)
class Catalogue:
    """The tensors have one number a name."""

    names: list[str]
    offsets: Tensor
    """Of its line in the index."""
    shards: Tensor
    keys: Tensor
    moments: Tensor
    text_ids: Tensor
    end: int
    digest: str
    """Of the index up to `end`, which tells whether this still describes it."""
    rows: Tensor | None = None
    """In a pooled folder: its row, when its shard's values are taken as one matrix."""

    @classmethod
    def read(cls, folder: Path) -> "Catalogue":
        return _kept(folder) or _parsed(folder)

    def with_rows(self, folder: Path) -> "Catalogue":
        if self.rows is not None:
            return self
        rows = torch.empty_like(self.keys)
        for shard, numbers in self._by_shard(folder):
            with explained_shard(shard), shard.open("rb") as file:
                tensors, _ = read_header(file)
                spans = (tensors[str(key)]["data_offsets"] for key in self.keys[numbers].tolist())
                rows[numbers] = torch.tensor([start // (end - start) for start, end in spans])
        return replace(self, rows=rows)

    def blocks(self, folder: Path) -> list[VectorBlock]:
        """Map a pooled folder's shards. Other types than float32 are widened, and so take memory."""
        rows, blocks = self.with_rows(folder).rows, list[VectorBlock]()
        assert rows is not None
        for shard, numbers in self._by_shard(folder):
            with explained_shard(shard), shard.open("rb") as file:
                if not blocks:
                    some = read_header(file)[0][str(int(self.keys[numbers[0]]))]
                    file.seek(0)
                start = 8 + int.from_bytes(file.read(8), "little")
                content = torch.from_file(str(shard), size=shard.stat().st_size, dtype=torch.uint8)
                values = content[start:].view(_TYPES[some["dtype"]]).view(-1, some["shape"][1])
                if (rows[numbers] + self.moments[numbers]).max() >= len(values):
                    raise ValueError("it is cut off")
            blocks.append(VectorBlock(values.float(), rows[numbers], numbers))
        return blocks

    def moment_blocks(self, blocks: list[VectorBlock]) -> list[VectorBlock]:
        """Return the rows that follow the videos' own. They are numbered video by video."""
        firsts, found = self.moments.cumsum(0) - self.moments, []
        for values, rows, numbers in blocks:
            if len(owners := torch.repeat_interleave(counts := self.moments[numbers])):
                steps = torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]
                found.append(VectorBlock(values, rows[owners] + 1 + steps, firsts[numbers][owners] + steps))
        return found

    def _by_shard(self, folder: Path) -> Iterator[tuple[Path, Tensor]]:
        shards, counts = self.shards.unique(return_counts=True)
        numbers = self.shards.argsort(stable=True).split(counts.tolist())
        return zip((folder / slots.shard_name(shard) for shard in shards.tolist()), numbers, strict=True)


@contextmanager
def explained_shard(shard: Path, what: str = "it") -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, RuntimeError, ZeroDivisionError, MediaError) as error:
        advice = "if the shard is damaged or missing, delete it and run mtmd embed again"
        raise MediaError(f"{shard}: cannot read {what}: {brief(error)}; {advice}") from error


def check_whole(shard: BinaryIO) -> None:
    ends = (each["data_offsets"][1] for each in read_header(shard)[0].values())
    if max(ends, default=0) + shard.tell() > shard.seek(0, os.SEEK_END):
        raise ValueError("it is cut off")


def refresh_catalogue(folder: Path, *, is_pooled: bool, current: Catalogue | None = None) -> None:
    """For the holder of the folder's lock. Passing `current` saves parsing the index."""
    if _index_bytes(folder) < _LEAST_INDEX_BYTES or _kept(folder):
        return
    found = current or _parsed(folder)
    with suppress(MediaError):  # a shard is missing, which a search will say
        found = found.with_rows(folder) if is_pooled else found
    tensors = {name: value for name, value in vars(found).items() if isinstance(value, Tensor)}
    names = bytearray()
    for piece in json.JSONEncoder().iterencode(found.names):  # `dumps` would hold them three times over
        names += piece.encode()
    tensors["names"] = torch.frombuffer(names, dtype=torch.uint8)
    about = {"version": _VERSION, "end": str(found.end), "digest": found.digest}
    with write_whole(folder / FILE, INTERNAL) as draft, draft.open("wb") as file:
        write_tensors(file, {name: (each, each.dtype) for name, each in tensors.items()}, about)


def _kept(folder: Path) -> Catalogue | None:
    """It is only a copy, so one that is damaged, newer or out of date is passed over."""
    with suppress(*DAMAGE), safe_open(folder / FILE, "pt", backend="pread") as file:
        about = file.metadata()
        end, digest = int(about["end"]), about["digest"]
        has_same_size = end == _index_bytes(folder)
        if about["version"] == _VERSION and has_same_size and digest == digest_up_to(folder, end):
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            names = json.loads(tensors.pop("names").numpy().tobytes())
            return Catalogue(names, end=end, digest=digest, **tensors)
    return None


def _parsed(folder: Path) -> Catalogue:
    records, end = (found := slots.Slots(folder)).get_records(), found.journal.end
    places = [(record.offset, *record.summary) for record in records.values()]
    columns = torch.tensor(places, dtype=torch.int64).view(-1, 5).T.contiguous()
    offsets, shards, keys, moments, text_ids = (column.clone() for column in columns)
    return Catalogue(list(records), offsets, shards, keys, moments, text_ids, end, digest_up_to(folder, end))


def _index_bytes(folder: Path) -> int:
    return path.stat().st_size if (path := folder / slots.FILE).is_file() else 0


def digest_up_to(folder: Path, end: int) -> str:
    digest = xxhash.xxh3_128()
    with suppress(FileNotFoundError), (folder / slots.FILE).open("rb") as file:
        while chunk := file.read(min(2**20, end - file.tell())):
            digest.update(chunk)
    return digest.hexdigest()

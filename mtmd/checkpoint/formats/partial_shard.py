"""Downloading selected tensors of a remote safetensors shard by byte ranges, into a partial shard."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from mtmd.embedding.storage import NotSafetensors, encoded_header, read_header
from mtmd.errors import CheckpointError

ByteRange = tuple[int, int]
Write = Callable[[bytes], object]


class FullDownloadRequired(Exception):
    """The server does not support range requests, or every tensor of the shard is requested."""


@dataclass
class RemoteFile:
    """A file that is read by byte ranges, and resumes after a dropped connection."""

    copy_range: Callable[[int, int, Write], int]
    """Writes at least the first byte of a range (start, end), and returns the number of bytes written."""
    position: int = 0

    def copy(self, start: int, end: int, write: Write) -> None:
        while start < end:
            start += self.copy_range(start, end, write)
        self.position = end

    def read(self, count: int = 0, /) -> bytes:
        data = bytearray()
        self.copy(self.position, self.position + count, data.extend)
        return bytes(data)


def download_partial_shard(shard: RemoteFile, prefixes: tuple[str, ...], target: Path, label: str) -> None:
    """Download the tensors that match `prefixes`. After an interruption, it resumes from a `.part` file."""
    header, ranges = _plan_download(shard, prefixes)
    part_path = target.with_suffix(".part")
    total_size = len(header) + sum(end - start for start, end in ranges)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if target.exists():  # another process has downloaded it
            return
        if not part_path.exists() or not len(header) <= part_path.stat().st_size <= total_size:
            part_path.write_bytes(header)
        done_size = part_path.stat().st_size
        bar = tqdm(desc=label, total=total_size, initial=done_size, unit="B", unit_scale=True, disable=None)
        with bar, part_path.open("ab") as file:
            for start, end in _skip_bytes(ranges, done_size - len(header)):
                shard.copy(start, end, lambda data: bar.update(file.write(data)))
            file.flush()
            os.fsync(file.fileno())
        part_path.replace(target)


def _plan_download(shard: RemoteFile, prefixes: tuple[str, ...]) -> tuple[bytes, list[ByteRange]]:
    """Return the partial shard's header, and the byte ranges of `shard` that follow it."""
    selected: dict[str, Any] = {}
    ranges: list[ByteRange] = []
    try:
        entries, _ = read_header(shard)
        names = [name for name in entries if name.startswith(prefixes)]
        size = 0
        for name in sorted(names, key=lambda name: entries[name]["data_offsets"]):
            start, end = (shard.position + int(offset) for offset in entries[name]["data_offsets"])
            selected[name] = entries[name] | {"data_offsets": [size, size := size + end - start]}
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))
    except NotSafetensors as error:
        raise FullDownloadRequired from error  # the reader of the full file reports the cause
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError("a shard's header is damaged") from error
    if len(selected) == len(entries):
        raise FullDownloadRequired
    return encoded_header(selected), ranges


def _skip_bytes(ranges: list[ByteRange], skipped_size: int) -> Iterator[ByteRange]:
    for start, end in ranges:
        if skipped_size < end - start:
            yield start + skipped_size, end
        skipped_size = max(0, skipped_size - (end - start))

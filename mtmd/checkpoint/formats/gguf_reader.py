"""Reading GGUF files: any file's header, and an mmproj as a checkpoint.

`gguf.GGUFReader` trusts the counts it reads, so one damaged byte can make it loop until memory
runs out, and it takes many seconds to parse a text model's vocabulary. This reader avoids both.
"""

import math
import os
import struct
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from mtmd.checkpoint.formats.interface import (
    GGUF_ADAPTER_MESSAGE,
    CheckpointFormat,
    Settings,
    build_missing_error,
)
from mtmd.errors import CheckpointError, brief
from mtmd.files import change_stamp, failed_download, why_unreadable

_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_HEADER_BYTES = 2**27
_MAX_ARRAY_LENGTH = 2**16  # longer ones are vocabularies, which only llama.cpp needs
_DAMAGED_MESSAGE = "the file is truncated or damaged; download it again"
_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: GGMLQuantizationType
    offset: int
    size: int
    file: Path


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path, *, with_tensors: bool = True) -> Header:
    """Set `with_tensors=False` for a text model, whose tensor types may be newer than `gguf`."""
    try:
        with path.open("rb") as file:
            prefix = file.read(64)
            if not prefix.startswith(b"GGUF"):
                raise CheckpointError(failed_download(prefix) or "not a GGUF file")
            file.seek(4)
            return _HeaderReader(file).read(with_tensors)
    except OSError as error:
        raise CheckpointError(why_unreadable(error)) from error


class _HeaderReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._file_size = os.fstat(file.fileno()).st_size
        self._remaining_bytes = min(self._file_size, _MAX_HEADER_BYTES) - file.tell()

    def read(self, with_tensors: bool) -> Header:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise CheckpointError(f"GGUF version {version} is unknown; little-endian 2 and 3 are supported")
        metadata = {self._read_name(): self._read_value(*self._unpack("I")) for _ in range(key_count)}
        if not with_tensors:
            return Header(metadata, {})
        tensors = {self._read_name(): self._read_tensor_info() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or len(tensors) != tensor_count:
            raise CheckpointError(_DAMAGED_MESSAGE)
        start = end = self._file.tell() + -self._file.tell() % alignment
        for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
            if info.offset % alignment or start + info.offset < end:
                raise CheckpointError(f"the tensor {name} overlaps another: {_DAMAGED_MESSAGE}")
            if (end := start + info.offset + info.size) > self._file_size:
                raise CheckpointError(f"the tensor {name} extends past the end: {_DAMAGED_MESSAGE}")
            tensors[name] = info._replace(offset=start + info.offset)
        return Header(metadata, tensors)

    def _read_bytes(self, size: int) -> bytes:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise CheckpointError(_DAMAGED_MESSAGE)
        return self._file.read(size)

    def _unpack(self, struct_format: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{struct_format}", self._read_bytes(struct.calcsize(f"<{struct_format}")))

    def _read_string(self) -> str:
        return self._read_bytes(int.from_bytes(self._read_bytes(8), "little")).decode(errors="replace")

    def _read_name(self) -> str:
        name = self._read_string()
        if not 0 < len(name) < 1024 or not name.isprintable():
            raise CheckpointError(_DAMAGED_MESSAGE)
        return name

    def _read_value(self, type_id: int) -> Any:
        if type_id == GGUFValueType.STRING:
            return self._read_string()
        if type_id in _SCALAR_FORMATS:
            return self._unpack(_SCALAR_FORMATS[type_id])[0]
        if type_id != GGUFValueType.ARRAY:
            raise CheckpointError(_DAMAGED_MESSAGE)
        type_id, count = self._unpack("IQ")
        is_retained = count <= _MAX_ARRAY_LENGTH
        if type_id == GGUFValueType.STRING and count * 8 <= self._remaining_bytes:
            strings = [self._read_string() for _ in range(count)]
            return strings if is_retained else None
        if type_id not in _SCALAR_FORMATS:
            raise CheckpointError(_DAMAGED_MESSAGE)
        data = self._read_bytes(count * struct.calcsize(f"<{_SCALAR_FORMATS[type_id]}"))
        return list(struct.unpack(f"<{count}{_SCALAR_FORMATS[type_id]}", data)) if is_retained else None

    def _read_tensor_info(self) -> TensorInfo:
        (rank,) = self._unpack("I")
        if not 1 <= rank <= 5:
            raise CheckpointError(_DAMAGED_MESSAGE)
        *dimensions, type_id, offset = self._unpack(f"{rank}QIQ")
        if type_id not in GGML_QUANT_SIZES:
            raise CheckpointError(f"tensor type {type_id} is unknown: damaged file, or gguf is too old")
        block_size, block_bytes = GGML_QUANT_SIZES[type_id]
        if dimensions[0] % block_size:
            raise CheckpointError(_DAMAGED_MESSAGE)
        size = math.prod(dimensions) // block_size * block_bytes
        shape = tuple(reversed(dimensions))
        return TensorInfo(shape, GGMLQuantizationType(type_id), offset, size, Path(self._file.name))


class GgufCheckpoint:
    """A `Checkpoint` whose tensors are read, and dequantised, one at a time."""

    format: CheckpointFormat = "gguf"

    def __init__(self, first_path: Path, *other_paths: Path) -> None:
        metadata = read_header(first_path, with_tensors=False).metadata
        if metadata.get("general.type") == "adapter":
            raise CheckpointError(GGUF_ADAPTER_MESSAGE)
        if (part_count := metadata.get("split.count") or 1) != 1 + len(other_paths):
            raise CheckpointError(
                f"it is split into {part_count!r:.20} parts, whose names must end like -00001-of-00002.gguf"
            )
        architecture = metadata.get("general.architecture")
        if architecture != "clip":
            raise CheckpointError(
                f"this is a text model ({architecture!r:.40}), not a vision tower; "
                "the tower's file is usually named mmproj-*.gguf"
            )
        self.settings = Settings(metadata)
        self._versions = {path.absolute(): change_stamp(path) for path in (first_path, *other_paths)}
        tensors = {name: info for path in self._versions for name, info in read_header(path).tensors.items()}
        self._tensors = _repair_ffn_names(tensors, metadata)

    @property
    def paths(self) -> Collection[Path]:
        return self._versions.keys()

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._get_tensor_info(name).shape

    def get_stored_dtype(self, name: str) -> str:
        return self._get_tensor_info(name).dtype.name

    def read(self, name: str) -> Tensor:
        info = self._get_tensor_info(name)
        try:
            if change_stamp(info.file) != self._versions[info.file]:
                raise CheckpointError("the file has changed since it was opened; load it again")
            data = np.fromfile(info.file, np.uint8, count=info.size, offset=info.offset)
            if info.dtype.name in _FLOAT_DTYPES:
                return torch.from_numpy(data).view(_FLOAT_DTYPES[info.dtype.name]).view(info.shape)
            with np.errstate(all="ignore"):  # damaged scales are detected later, as non-finite embeddings
                values = gguf.dequantize(data.reshape(*info.shape[:-1], -1), info.dtype)
            return torch.from_numpy(values).view(info.shape)
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"cannot read the tensor {name}: {brief(error)}") from error

    def _get_tensor_info(self, name: str) -> TensorInfo:
        if name not in self._tensors:
            raise build_missing_error(name)
        return self._tensors[name]


def _repair_ffn_names(tensors: dict[str, TensorInfo], metadata: dict[str, object]) -> dict[str, TensorInfo]:
    """Undo older converters' swap of `ffn_up` and `ffn_down`, which the shapes reveal."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    width = metadata.get("clip.vision.embedding_length")
    if down is None or down.shape[0] == width or down.shape[-1] != width:
        return tensors

    def swap_name(name: str) -> str:
        old, new = ("ffn_up", "ffn_down") if "ffn_up" in name else ("ffn_down", "ffn_up")
        return name.replace(old, new) if name.startswith("v.blk.") else name

    return {swap_name(name): info for name, info in tensors.items()}

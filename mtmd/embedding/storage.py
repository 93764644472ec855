"""One embedding as a safetensors file. docs/formats.md describes it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from mtmd.errors import MediaError, brief
from mtmd.files import failed_download
from mtmd.formats import EMBEDDING_FORMAT
from mtmd.output import Kind
from mtmd.types import Grid

if TYPE_CHECKING:
    from _typeshed import SupportsRead

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
POOLS = None, "mean", "model"
DAMAGE = SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError
_LONGEST_HEADER, _PIECE_ROWS = 2**24, 1024
TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
TYPE_NAMES |= {torch.int64: "I64", torch.uint8: "U8"}


def check_storage(dtype: str = "float32", pool: str | None = None) -> None:
    if dtype not in list(DTYPES):
        raise MediaError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.40}")
    if pool not in POOLS:
        raise MediaError(f"pool must be 'mean', 'model' or None, not {pool!r:.40}")


def check_range(values: Tensor, dtype: str) -> None:
    """Refuse values that the type to store them in cannot hold."""
    check_storage(dtype)
    if dtype == "float16" and values.numel() and (ends := torch.stack(values.aminmax())).half().isinf().any():
        raise MediaError(f"a value of {ends.abs().max():g} is too large for float16; use bfloat16")


def in_pieces(values: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """Yield the values' bytes in a type, so that a long video's are never copied whole."""
    for rows in values.detach().split(_PIECE_ROWS):
        yield rows.to("cpu", dtype).contiguous().view(torch.uint8).numpy().reshape(-1).data


def write_tensors(
    file: IO[bytes], tensors: Mapping[str, tuple[Tensor, torch.dtype]], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file. Its own writer wants each tensor whole in the stored type."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (values, dtype) in tensors.items():
        offsets = [end, end := end + values.numel() * dtype.itemsize]
        header[name] = {"dtype": TYPE_NAMES[dtype], "shape": list(values.shape), "data_offsets": offsets}
    file.write(encoded_header(header))
    for values, dtype in tensors.values():
        file.writelines(in_pieces(values, dtype))


class NotSafetensors(ValueError):
    """Another kind of file, as opposed to a damaged one."""


def encoded_header(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(file: "SupportsRead[bytes]") -> tuple[dict[str, Any], dict[str, str]]:
    """Return what a safetensors file says of each tensor, and its metadata. The data is next in `file`.

    safetensors' own reader wants a whole file on disk, and does not tell where a tensor is.
    """
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER or not (text := file.read(length)).startswith(b"{"):
        raise NotSafetensors("it is not a safetensors file")
    tensors = json.loads(text)
    return tensors, tensors.pop("__metadata__", {})


def _is_embedding(path: Path) -> bool:
    with path.open("rb") as file:
        return read_header(file)[1]["format"] == EMBEDDING_FORMAT.name


EMBEDDING = Kind("an embedding that mtmd saved", _is_embedding)


def dump(file: IO[bytes], values: Tensor, dtype: str, grid: Grid, about: dict[str, Any]) -> None:
    check_range(values, dtype)
    metadata = {
        "format": EMBEDDING_FORMAT.name,
        "version": str(EMBEDDING_FORMAT.version),
        "embedding": json.dumps(about),
    }
    write_tensors(
        file, {"grid": (torch.tensor(grid), torch.int64), "values": (values, DTYPES[dtype])}, metadata
    )


def parse(file: IO[bytes]) -> tuple[Tensor, dict[str, Any]]:
    """Return the values and what the header says about them. Another kind of file is not read whole."""
    if cause := failed_download(file.read(64)):
        raise MediaError(cause)
    try:
        file.seek(0)
        _, metadata = read_header(file)
        if metadata.get("format") != EMBEDDING_FORMAT.name:
            raise MediaError("not an embedding that mtmd saved")
        EMBEDDING_FORMAT.check_version(metadata["version"], MediaError)
        file.seek(0)
        return safetensors.torch.load(file.read())["values"], json.loads(metadata["embedding"])
    except NotSafetensors as error:
        raise MediaError("not an embedding that mtmd saved") from error
    except (*DAMAGE, RuntimeError) as error:
        raise MediaError(f"damaged embedding file: {brief(error)}") from error

"""Vectors as one file: a NumPy matrix with its names beside it, or a Parquet table."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtmd.embedding.storage import DTYPES, check_range, in_pieces
from mtmd.extras import parquet
from mtmd.files import as_utf8
from mtmd.formats import VECTOR_TABLE_FORMAT
from mtmd.index.manifest import Manifest
from mtmd.index.places import get_page, path_in
from mtmd.index.selection import Item, vectors_of
from mtmd.output import Kind, Output, lock_output, replacing

_GROUP_ROWS = 16384
# The format has no room for a writer's name, but it allows any padding. NumPy's own header takes 128 bytes.
_NPY_START, _NPY_HEADER_BYTES = b"\x93NUMPY\x01\x00\xb6\x01", 448


def _is_matrix(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(_NPY_HEADER_BYTES).startswith(_NPY_START):
            return True
    # A matrix from before the mark is known by its names, which then had no last newline.
    names = _names_beside(path)
    if not _NAMES.describes(names) or (text := names.read_text()).endswith("\n"):
        return False
    return len(np.lib.format.open_memmap(path, "r")) == len(json.loads(text)["names"])


def _is_header(content: bytes) -> bool:
    return bool(json.loads(content)["format"] == VECTOR_TABLE_FORMAT.name)


MATRIX = Kind("a matrix that mtmd wrote", _is_matrix)
_NAMES = Kind("a list that mtmd wrote", lambda path: _is_header(path.read_bytes()))
_TABLE = Kind(
    "a table that mtmd wrote", lambda path: _is_header(parquet().read_schema(path).metadata[b"mtmd"])
)


@contextmanager
def claim_table(path: Path) -> Iterator[list[Output]]:
    """Yield the table, and after a matrix its names."""
    if_busy = f"{path}: another mtmd embed is writing it"
    if path.suffix.lower() == ".parquet":
        parquet()
        kinds = {path: _TABLE}
    else:
        kinds = {path: MATRIX} | dict.fromkeys(_name_files(path), _NAMES)
    with ExitStack() as stack:
        yield [stack.enter_context(lock_output(each, kind, if_busy=if_busy)) for each, kind in kinds.items()]


def write_table(files: Sequence[Output], items: Sequence[Item], dtype: str, made_by: Manifest) -> None:
    about = VECTOR_TABLE_FORMAT.to_header() | {
        "model": made_by.model,
        "fingerprint": made_by.fingerprint,
        "pool": made_by.settings["pool"],
    }
    with replacing(*files) as draft:
        if files[0].kind is _TABLE:
            _write_parquet(draft, items, dtype, json.dumps(about))
        else:
            check_range(vectors := vectors_of(items), dtype)
            _write_npy(draft, vectors, dtype)
            for file in files[1:]:
                names = [item.name for item in items]
                file.draft.write_text(json.dumps(about | {"names": names}, indent=0) + "\n")


def write_values(path: Path, values: Tensor, dtype: str) -> None:
    """Write one input's values. The names of a matrix that they replace go with it."""
    check_range(values, dtype)
    with ExitStack() as stack:
        files = [stack.enter_context(lock_output(path, MATRIX))]
        name_files = filter(_NAMES.describes, _name_files(path))
        files += [stack.enter_context(lock_output(name_file, _NAMES)) for name_file in name_files]
        with replacing(*files) as draft:
            _write_npy(draft, values, dtype)


def _names_beside(matrix: Path) -> Path:
    return matrix.with_suffix(".names.json")


def _name_files(matrix: Path) -> list[Path]:
    """A matrix that is written through a link has its names beside both ends."""
    files = _names_beside(Path(os.path.realpath(matrix))), _names_beside(matrix)
    return list({os.path.realpath(file): file for file in files}.values())


def _write_npy(path: Path, values: Tensor, dtype: str) -> None:
    about = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(values.shape)}
    with path.open("wb") as file:
        file.write((_NPY_START + repr(about).encode()).ljust(_NPY_HEADER_BYTES - 1) + b"\n")
        file.writelines(in_pieces(values, DTYPES[dtype]))


def _write_parquet(path: Path, items: Sequence[Item], dtype: str, about: str) -> None:
    module = parquet()
    import pyarrow

    vector = pyarrow.list_(pyarrow.type_for_alias(dtype), items[0].source.vectors.width)
    kinds = {"path": pyarrow.string(), "page": pyarrow.int32(), "second": pyarrow.float64()}
    schema = pyarrow.schema({"name": pyarrow.string(), "vector": vector, **kinds}, metadata={"mtmd": about})
    with path.open("wb") as file, module.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for row_group in batched(items, _GROUP_ROWS):
            names, paths, pages, seconds, vectors = zip(*_rows(row_group), strict=True)
            check_range(matrix := torch.from_numpy(np.stack(vectors)), dtype)
            values = pyarrow.array(matrix.to(getattr(torch, dtype)).flatten().numpy())
            values = pyarrow.FixedSizeListArray.from_arrays(values, type=vector)
            writer.write_table(pyarrow.table([names, values, paths, pages, seconds], schema=schema))


def _rows(items: Sequence[Item]) -> Iterator[tuple[str, str, int | None, float | None, NDArray[np.float32]]]:
    """A video's own row is followed by one for each shot."""
    lines = {
        index: index.entries([each.number for each in items if each.source is index])
        for index in {each.source for each in items}
    }
    for (name, index, _), vector in zip(items, vectors_of(items).numpy(), strict=True):
        entry = next(lines[index])
        where = as_utf8(name), as_utf8(path_in(entry, index.home)), get_page(entry)
        yield *where, None, vector
        if seconds := entry.get("moments"):
            yield from ((*where, *shot) for shot in zip(seconds, index.shots_of(entry).numpy(), strict=True))

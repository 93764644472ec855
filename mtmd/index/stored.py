"""`mtmd.open_embeddings`: an index as a mapping from names to embeddings."""

import os
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtmd.embedding import Embedding
from mtmd.errors import MediaError
from mtmd.files import StrPath
from mtmd.index.hits import IndexSearcher
from mtmd.index.index import Index


def open_embeddings(folder: StrPath) -> "StoredEmbeddings":
    """Open what `mtmd embed` wrote, as it stands now. An embedding is read when it is asked for."""
    return StoredEmbeddings(Index(Path(folder)))


class StoredEmbeddings(Mapping[str, Embedding]):
    """A folder's embeddings by name. Threads and a data loader's workers can share it."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __len__(self) -> int:
        return len(self._index.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.names)

    def __contains__(self, name: object) -> bool:
        return self._number(name) is not None

    def __getitem__(self, name: StrPath) -> Embedding:
        if (number := self._number(name)) is None:
            raise KeyError(name)
        return self._index.embedding(number)

    def __repr__(self) -> str:
        return f"<{len(self)} embeddings by {self._index.manifest.model} in {self._index.folder}>"

    def matrix(self) -> tuple[list[str], Tensor]:
        """Return the names, and their vectors as they were stored, in float32: [names, width]."""
        return list(self), self._index.vectors.gather(torch.arange(len(self)))

    def search(self, vector: Any, k: int = 10) -> list[tuple[str, float]]:
        """Return the `k` nearest as (name, cosine), best first. `vector` is [width] or [1, width]."""
        if not isinstance(k, Integral) or k < 1:
            raise MediaError(f"k must be a whole number of at least 1, not {k!r:.40}")
        if not (width := self._index.vectors.width):
            return []
        hits = IndexSearcher(self._index).nearest(_query(vector, width), int(k))
        return [(hit.name, hit.score) for hit in hits]

    def duplicates(self, threshold: float | None = None) -> list[list[str]]:
        """Return groups of names whose files are copies of each other, each with the one to keep first.

        Args:
            threshold: Return instead the groups whose cosines reach this, directly or through each other.
        """
        if not isinstance(threshold, float | Real | None):
            raise MediaError(f"the threshold is a cosine, not {threshold!r:.40}")
        finder = IndexSearcher(self._index)
        groups = finder.copies() if threshold is None else finder.similar(float(threshold))
        return [[hit.name for hit in group] for group in groups]

    def _number(self, name: object) -> int | None:
        return self._index.number_of(os.fsdecode(name)) if isinstance(name, str | os.PathLike) else None


def _query(vector: Any, width: int) -> Tensor:
    if isinstance(vector, str | bytes | os.PathLike):
        raise MediaError("search takes a vector; make one with a retriever's encode_text or encode_media")
    vector = vector.pooled().values if isinstance(vector, Embedding) else vector
    try:
        query = vector if isinstance(vector, Tensor) else torch.from_numpy(np.array(vector, np.float32))
    except (TypeError, ValueError) as error:
        raise MediaError(f"search takes a vector of numbers, not this {type(vector).__name__}") from error
    if query.shape not in ((width,), (1, width)):
        raise MediaError(f"search takes one vector of {width} numbers, not {list(query.shape)}")
    if not query.isfinite().all() or not query.any():
        raise MediaError("the vector must be finite, and not all zeros")
    return query.detach().to("cpu", torch.float32).flatten()

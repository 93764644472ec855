"""Exact similarity search and grouping over vectors that stay in the blocks in which they were read."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_MIN_COUNT_TO_CENTER = 3  # two vectors are exact opposites after centering
_MIN_RELATIVE_SPREAD = 1e-4  # below this, centered vectors are only rounding error
_TILE = 2048


class VectorBlock(NamedTuple):
    """A shard's vectors. Only `rows` of `values` are current; the others were replaced."""

    values: Tensor
    rows: Tensor
    indices: Tensor
    """The global index of each of `rows`."""


class Vectors:
    """A set of vectors whose cosine similarities are computed after subtracting `center`."""

    def __init__(self, blocks: Sequence[VectorBlock], width: int, center: Tensor | None = None) -> None:
        self._blocks, self.width, self.center = blocks, width, center
        self._count = sum(len(block.rows) for block in blocks)

    def center_on_mean(self) -> "Vectors":
        """Return the vectors centered on their mean, since mean-pooled tokens have a large common part."""
        if self._count < _MIN_COUNT_TO_CENTER:
            return self
        total = torch.stack([values[rows].sum(0, dtype=torch.float64) for values, rows, _ in self._blocks])
        centered = Vectors(self._blocks, self.width, mean := (total.sum(0) / self._count).float())
        return centered if centered._norms.max() > _MIN_RELATIVE_SPREAD * mean.norm() else self

    def gather(self, requested: Tensor) -> Tensor:
        positions, vectors = torch.full([self._count], -1), torch.empty(len(requested), self.width)
        positions[requested] = torch.arange(len(requested))
        for values, rows, indices in self._blocks:
            is_requested = positions[indices] >= 0
            vectors[positions[indices[is_requested]]] = values[rows[is_requested]]
        return vectors

    def gather_normalized(self, requested: Tensor) -> Tensor:
        """Return the `requested` vectors centered and normalized, so that dot products are cosines."""
        vectors = self.gather(requested).sub_(0 if self.center is None else self.center)
        return functional.normalize(vectors, dim=1, out=vectors)

    def warm_up(self) -> None:
        """Compute the norms, which reads all values once."""
        _ = self._norms

    def compute_cosines(self, query: Tensor) -> Tensor:
        direction = functional.normalize(self._subtract_center(query), dim=0)
        products = torch.empty(self._count)
        for values, rows, indices in self._blocks:
            products[indices] = (values @ direction)[rows]
        products -= 0 if self.center is None else self.center @ direction
        return (products / self._norms).clamp_(-1, 1)

    def _subtract_center(self, vectors: Tensor) -> Tensor:
        return vectors if self.center is None else vectors - self.center

    @cached_property
    def _norms(self) -> Tensor:
        norms = torch.empty(self._count)
        for values, rows, indices in self._blocks:
            norms[indices] = self._subtract_center(values).norm(dim=1)[rows]
        return norms.clamp_(min=1e-30)


def iter_ranked(cosines: Tensor, count: int) -> Iterator[tuple[int, float]]:
    """Yield (index, cosine) in stable descending order. Only the top `count` are sorted at first."""
    yielded_count = 0
    while yielded_count < len(cosines):
        threshold = cosines.topk(min(count, len(cosines))).values[-1]
        indices = (cosines >= threshold).nonzero().flatten()
        indices = indices[cosines[indices].argsort(descending=True, stable=True)][yielded_count:]
        yield from zip(indices.tolist(), cosines[indices].tolist(), strict=True)
        yielded_count += len(indices)
        count = 4 * yielded_count


def find_components(count: int, compare: Callable[[slice, slice], Tensor | None]) -> list[list[int]]:
    """Return the connected components with more than one of the `count` items, computed tile by tile.

    `compare` takes two slices of items, and returns their boolean adjacency matrix, or None if it is empty.
    """
    parents = np.arange(count)
    for row_start in range(0, count, _TILE):
        for column_start in range(row_start, count, _TILE):
            rows, columns = (slice(start, start + _TILE) for start in (row_start, column_start))
            if (adjacency := compare(rows, columns)) is not None:
                _union_tile(parents, adjacency.numpy(), row_start, column_start)
    roots = _find_roots(parents, np.arange(count))
    components: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.bincount(roots)[roots] > 1).tolist():
        components.setdefault(roots[index], []).append(index)
    return list(components.values())


def _union_tile(parents: NDArray[np.int64], adjacency: NDArray[np.bool_], top: int, left: int) -> None:
    """Run union-find on a whole tile at once, so that thousands of duplicates need no loop over pairs."""
    rows, columns = top + np.arange(adjacency.shape[0]), left + np.arange(adjacency.shape[1])
    while True:
        row_roots, column_roots = _find_roots(parents, rows), _find_roots(parents, columns)
        adjacency &= row_roots[:, None] != column_roots
        if not adjacency.any():
            return
        linked_rows, linked_columns = adjacency.any(axis=1), adjacency.any(axis=0)
        first = row_roots[np.r_[np.flatnonzero(linked_rows), adjacency.argmax(axis=0)[linked_columns]]]
        second = column_roots[np.r_[adjacency.argmax(axis=1)[linked_rows], np.flatnonzero(linked_columns)]]
        np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))


def _find_roots(parents: NDArray[np.int64], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    roots = parents[indices]
    while ((next_roots := parents[roots]) != roots).any():
        parents[indices] = roots = next_roots
    return roots

"""Which items may be copies, by their sketches: small squares of grey levels, in any turn."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtmd.media.previews import SKETCH_SIDE
from mtmd.tasks.retrieval.vectors import find_components

GLANCE_SIDE = 128
"""Of the larger sketches that tell a crowd's members apart."""
# A copy that lost its colour profile has another brightness and contrast, so sketches are standardised.
_MOST_BRIGHTER, _LEAST_CONTRAST, _RADIUS = 8, 40, 0.04 * SKETCH_SIDE
_WEIGHED, _NEIGHBOURS, _AT_ONCE = 96, 8, 512


def crowds(sketches: Sequence[bytes]) -> list[list[int]]:
    """Group the sketches that are near each other. Two cheaper bounds rule out most pairs."""
    if not sketches:
        return []
    squares = _squares(sketches, SKETCH_SIDE).float()
    means, order = squares.mean((1, 2)).sort()
    squares = squares[order].sub_(means[:, None, None])
    squares /= squares.std((1, 2), keepdim=True) + _LEAST_CONTRAST
    symmetric = _symmetric(squares)

    def alike(rows: slice, columns: slice) -> Tensor | None:
        if means[columns][0] - means[rows][-1] > _MOST_BRIGHTER:
            return None
        pairs = torch.cdist(symmetric[rows], symmetric[columns]) <= _RADIUS
        pairs = pairs.triu_(1) if rows == columns else pairs
        down, across = (pairs.any(axis).nonzero().flatten() for axis in (1, 0))
        if not len(down):
            return None
        ours, turns = squares[rows][down].flatten(1), _turned(squares[columns][across]).flatten(2)
        near = torch.stack([torch.cdist(ours, turn) <= _RADIUS for turn in turns]).any(0)
        gaps = means[columns][across] - means[rows][down, None]
        pairs[down[:, None], across] = near & (gaps.abs() <= _MOST_BRIGHTER)
        return pairs

    return [order[crowd].sort().values.tolist() for crowd in find_components(len(order), alike)]


def neighbours(glances: Sequence[bytes]) -> list[list[int]]:
    """Return for each glance the few that it is nearest to, or that are nearest to it, best first.

    Both ways count: a clean page is nearer to its siblings than to its own noisy copy.
    """
    if len(glances) < 2:
        return [[] for _ in glances]
    squares, found = _squares(glances, GLANCE_SIDE), defaultdict[int, dict[int, int]](dict)
    symmetric = _symmetric(squares)
    symmetric -= symmetric.mean(0)  # or rounding would drown a digit
    count = min(len(squares), _WEIGHED + 1)
    nearest = [
        torch.cdist(part, symmetric).topk(count, largest=False).indices for part in symmetric.split(_AT_ONCE)
    ]
    for number, others in enumerate(torch.cat(nearest)):
        # By the largest difference, since an edit is large in one place and noise is small in many.
        ours, theirs = _turned(squares[number]).flatten(1), squares[others].flatten(1)[:, None]
        errors = ours.maximum(theirs).sub_(ours.minimum(theirs)).amax(2).amin(1)
        for error, other in sorted(zip(errors.tolist(), others.tolist(), strict=True))[: _NEIGHBOURS + 1]:
            if other != number:
                found[number][other] = found[other][number] = error
    return [sorted(found[number], key=found[number].__getitem__) for number in range(len(squares))]


def _symmetric(squares: Tensor) -> Tensor:
    """Return the part that no turn changes. Distances between these are no larger than the squares' own."""
    half = squares.shape[-1] // 2
    quarters = [_turned(part)[..., :half, :half].float().mean(0) for part in squares.split(_AT_ONCE)]
    return 2 * torch.cat(quarters).flatten(1)


def _turned(squares: Tensor) -> Tensor:
    """Return all eight turns and mirror images, along a new first dimension."""
    return torch.stack([side.rot90(turns, (-2, -1)) for side in (squares, squares.mT) for turns in range(4)])


def _squares(sketches: Sequence[bytes], side: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(sketches), np.uint8)).view(-1, side, side)

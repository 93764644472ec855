"""A text model's RoPE, and M-RoPE, in which each frequency uses one axis: time, row or column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mtmd.layers.attention import Rotary

Position = tuple[int, ...]
"""Time, row and column, or XD-RoPE's four axes. They differ only for media tokens."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float32]
    axes: NDArray[np.int64]
    """For each frequency, the index of the position axis that it uses."""

    def __call__(self, positions: Sequence[Position]) -> Rotary:
        # The angles are rounded to float32, as in training.
        angles = (np.array(positions, np.float32).take(self.axes, 1) * self.frequencies).astype(np.float64)
        return Rotary(
            *(torch.from_numpy(function(angles).astype(np.float32)) for function in (np.cos, np.sin))
        )

"""The towers' RoPE variants, which map a patch's position to the angles of a head's channel pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from mtmd.devices import upload
from mtmd.settings import SettingsGroup
from mtmd.types import Grid


@dataclass(frozen=True, kw_only=True)
class Rope2d(SettingsGroup):
    """Half of the pairs rotate with the patch's row, and half with its column."""

    rotary_base: float = 10000.0
    """RoPE's theta."""

    def compute_angles(self, positions: Tensor, grids: Sequence[Grid], pair_count: int) -> Tensor:
        """Map the [patches, axes] positions of frames with `grids` to [patches, pair_count] angles."""
        axis_pair_count = pair_count // positions.shape[1]
        indices = torch.arange(axis_pair_count, dtype=torch.float32, device=positions.device)
        return (positions[:, :, None] * self.compute_frequencies(indices, axis_pair_count)).flatten(1)

    def compute_frequencies(self, indices: Tensor, axis_pair_count: int) -> Tensor:
        return self.rotary_base ** -(indices / axis_pair_count)


@dataclass(frozen=True, kw_only=True)
class AlternatingRope(Rope2d):
    """Pixtral's: rows and columns alternate along one series of frequencies."""

    rotary_layout: Literal["alternating"] = "alternating"

    def compute_frequencies(self, indices: Tensor, axis_pair_count: int) -> Tensor:
        return super().compute_frequencies(torch.stack([indices, indices + 0.5]), axis_pair_count)


@dataclass(frozen=True, kw_only=True)
class Rope3d(Rope2d):
    """MiniMax's: a third each for the video frame, the row and the column. Remaining pairs do not rotate."""

    rotary_layout: Literal["thirds"] = "thirds"

    def compute_angles(self, positions: Tensor, grids: Sequence[Grid], pair_count: int) -> Tensor:
        frame_indices = torch.cat([torch.arange(g.frames).repeat_interleave(g.rows * g.cols) for g in grids])
        positions = torch.column_stack([upload(frame_indices, positions.device), positions])
        return functional.pad(super().compute_angles(positions, grids, pair_count), (0, pair_count % 3))


@dataclass(frozen=True, kw_only=True)
class Rope1d(Rope2d):
    """A text model's, for audio: every pair rotates with the column."""

    def compute_angles(self, positions: Tensor, grids: Sequence[Grid], pair_count: int) -> Tensor:
        return super().compute_angles(positions[:, -1:], grids, pair_count)


@dataclass(frozen=True, kw_only=True)
class CentredRope(Rope2d):
    """DINOv3's: a patch's centre, from -1 to 1 along each side. Class tokens and registers do not rotate."""

    rotary_layout: Literal["centred"] = "centred"

    def compute_angles(self, positions: Tensor, grids: Sequence[Grid], pair_count: int) -> Tensor:
        prefix_length = (len(positions) - sum(grid.rows * grid.cols for grid in grids)) // len(grids)
        sides = [
            functional.pad(torch.tensor(g[1:]).expand(g.rows * g.cols, 2), (0, 0, prefix_length, 0), value=1)
            for g in grids
        ]
        centres = (2 * positions + 1) / upload(torch.cat(sides), positions.device) - 1
        return super().compute_angles(2 * math.pi * centres, grids, pair_count)

"""A description of the attention mask, and the derived tensors that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mtmd.devices import upload

QUERY_BLOCK = 64


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """One block's mask: a query sees the keys of its sequence within `window_radius`, in permuted order."""

    seq_lens: tuple[int, ...]
    """The sequence lengths in permuted order: the differences of `cu_seqlens`."""
    permutation: Tensor
    """Maps each position in permuted order to its token's index."""
    inverse_permutation: Tensor
    window_radius: int | None = None
    grid_widths: tuple[int, ...] = ()
    """The number of columns of each sequence, if the sequences are grids."""
    is_causal: bool = False
    """Whether a query sees only the keys up to its own position."""

    @classmethod
    def full(
        cls, seq_lens: Sequence[int], device: torch.device, *, is_causal: bool = False
    ) -> "AttentionMetadata":
        """Describe consecutive sequences, with no permutation and no window."""
        permutation = torch.arange(sum(seq_lens), device=device)
        return cls(tuple(seq_lens), permutation, permutation, is_causal=is_causal)

    @cached_property
    def band_mask(self) -> Tensor:
        """The window mask that all query blocks share: [block, block + 2 * radius]."""
        return upload(build_window_mask(self.window_radius or 0), self.permutation.device)

    @cached_property
    def spans(self) -> Tensor:
        """Each query's start and stop key, in permuted order: int32 [2, tokens], on the device."""
        seq_lens = np.array(self.seq_lens, np.int32)
        stops = np.repeat(seq_lens.cumsum(dtype=np.int32), seq_lens)
        starts = stops - np.repeat(seq_lens, seq_lens)
        if self.window_radius is not None:
            positions = np.arange(len(stops), dtype=np.int32)
            starts = np.maximum(starts, positions - self.window_radius)
            stops = np.minimum(stops, positions + self.window_radius + 1)
        return self._upload(np.stack([starts, stops]))

    @cached_property
    def sequences_by_length(self) -> list[Tensor]:
        """For each distinct length, the token indices of the sequences that have it: [sequences, length]."""
        seq_lens = np.array(self.seq_lens)
        starts = seq_lens.cumsum() - seq_lens
        groups = (starts[seq_lens == length, None] + np.arange(length) for length in np.unique(seq_lens))
        return [self.permutation[self._upload(group)] for group in groups]

    @cached_property
    def sequence_ids(self) -> Tensor:
        """Each position's sequence index, in permuted order."""
        return self._upload(np.repeat(np.arange(len(self.seq_lens)), self.seq_lens))

    @cached_property
    def max_key_count(self) -> int:
        """The maximum number of keys that a query sees."""
        max_length = max(self.seq_lens)
        return max_length if self.window_radius is None else min(max_length, 2 * self.window_radius + 1)

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.permutation.device)


def build_window_mask(window_radius: int) -> Tensor:
    """Return a query block's mask over the keys within `window_radius` of the block."""
    queries, keys = torch.arange(QUERY_BLOCK), torch.arange(-window_radius, QUERY_BLOCK + window_radius)
    return (queries[:, None] - keys).abs() <= window_radius

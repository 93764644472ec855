"""The KV cache: what the scheduler may ask of any back end's, and mtmd's own paged one."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, count, filterfalse
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtmd.layers.attention import UpdateCache

PAGE_SIZE = 64  # tokens, as in the C kernels
_ALIGNMENT = 64


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


class KVCache:
    """The cached state of a fixed number of sequences, which are addressed by slot index."""

    page_capacity = sys.maxsize
    supports_prefix_sharing = False
    needs_state_snapshot = False
    """Whether recurrent layers or sliding windows may prevent truncation, except back to a snapshot."""

    def reserve_tokens(self, lengths: Mapping[int, int]) -> None:
        """Grow, if necessary, so that these slots can reach these lengths."""

    def truncate_cache(self, slot: int, length: int) -> int:
        """Keep at most `length` tokens, and return how many were kept. It also undoes an interrupted step."""
        raise NotImplementedError

    def save_state_snapshot(self, slot: int) -> None:
        """Save the layers that cannot be truncated, in place of the slot's last snapshot."""

    def share_prefix(self, source: int, target: int, length: int) -> None:
        """Replace the contents of slot `target` by the first `length` tokens of slot `source`."""
        raise NotImplementedError


class CacheSpan(NamedTuple):
    """The tokens that one batch appends to one slot."""

    block_table: list[int]
    start: int
    length: int


class PagedKVCache(KVCache):
    """Preallocated pages, of which each slot has a block table. A shared page is copied before a write.

    Which pages are free or shared is derived from the tables, so an interrupt cannot leak one.
    """

    def __init__(
        self,
        slot_count: int,
        max_length: int,
        page_shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        state_shape: tuple[int, ...] = (0,),
    ) -> None:
        """`state_shape` is that of each slot's fixed-size state: recurrent, or cross-attention's KV."""
        page_count = slot_count * count_pages(max_length)
        page_count = min(page_count, _get_max_bytes() // (math.prod(page_shape) * dtype.itemsize))
        while True:
            try:
                self.pages = _allocate_zeros((page_count, *page_shape), dtype, device)
                break
            except MemoryError:  # the system does not overcommit
                if not (page_count := page_count // 4):
                    raise
        self.states = _allocate_zeros((slot_count, *state_shape), dtype, device)
        self.block_tables: list[list[int]] = [[] for _ in range(slot_count)]
        self.page_capacity = page_count
        self.supports_prefix_sharing = not self.states.numel()

    def truncate_cache(self, slot: int, length: int) -> int:
        del self.block_tables[slot][count_pages(length) :]
        return length

    def share_prefix(self, source: int, target: int, length: int) -> None:
        self.block_tables[target] = self.block_tables[source][: count_pages(length)]

    def allocate_span(self, slot: int, start: int, length: int) -> CacheSpan:
        """Give `slot` pages of its own for `length` tokens from index `start`."""
        table, first = self.block_tables[slot], start // PAGE_SIZE
        free_pages = self._iter_free_pages()
        if (page := table[first : first + 1]) and sum(
            t[first : first + 1] == page for t in self.block_tables
        ) > 1:
            self.pages[copy := next(free_pages)] = self.pages[table[first]]
            table[first] = copy
        table += (next(free_pages) for _ in range(count_pages(start + length) - len(table)))
        return CacheSpan(table, start, length)

    def build_layer_updates(self, spans: list[CacheSpan]) -> list[UpdateCache]:
        """Return `attention`'s `cache` for each layer. A page is [layer, token, key or value, head, d]."""
        to_tensor = partial(torch.tensor, device=self.pages.device)
        slot_mapping = [
            (table[index // PAGE_SIZE], index % PAGE_SIZE)
            for table, start, length in spans
            for index in range(start, start + length)
        ]
        page_ids, offsets = to_tensor(slot_mapping).unbind(1)
        tables = [(to_tensor(table), start + length) for table, start, length in spans]

        def update_layer(layer: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            layer[page_ids, offsets] = torch.stack([k, v], dim=1)
            for table, length in tables:
                keys, values = layer.index_select(0, table).flatten(0, 1)[:length].unbind(1)
                yield keys, values

        return [partial(update_layer, layer) for layer in self.pages.unbind(1)]

    def _iter_free_pages(self) -> Iterator[int]:
        """The lowest come first, so that memory use follows the number of pages in use."""
        yield from filterfalse(set(chain(*self.block_tables)).__contains__, count())


def _get_max_bytes() -> int:
    """Half of the memory, or an eighth of a limited address space, which the model also needs."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    half_of_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return half_of_memory if limit == resource.RLIM_INFINITY else min(half_of_memory, limit // 8)


def _allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, NumPy's zeros take no memory until they are written, and torch's would."""
    if device.type != "cpu" or not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)

"""Several sequences' KV caches as one of transformers' batched caches, pad_and_stack on the left."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer


def is_batchable(layer: object) -> bool:
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)


class BatchedCache:
    """The cache of a batch. It lasts while the same sequences decode together, so a step copies nothing."""

    def __init__(self, caches: list[Any], lengths: list[int]) -> None:
        self._padding = [max(lengths) - length for length in lengths]
        self.cache = _replace_layers(
            caches[0], [_batch_layers(layers, max(lengths)) for layers in _group_by_layer(caches)]
        )

    def build_attention_mask(self, lengths: list[int], device: torch.device) -> Tensor | None:
        if not any(self._padding):
            return None
        return (
            torch.arange(max(lengths), device=device) >= torch.tensor(self._padding, device=device)[:, None]
        )

    def split(self, lengths: list[int]) -> list[Any]:
        return [
            _replace_layers(
                self.cache, [_extract_sequence(layer, row, padding, length) for layer in self.cache.layers]
            )
            for row, (padding, length) in enumerate(zip(self._padding, lengths, strict=True))
        ]


def _group_by_layer(caches: list[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*(cache.layers for cache in caches), strict=True))


def _replace_layers(cache: Any, layers: list[Any]) -> Any:
    result = copy.copy(cache)
    result.layers = layers
    return result


def _replace_states(layer: Any, keys: Tensor, values: Tensor, length: int) -> Any:
    result = copy.copy(layer)
    result.keys, result.values = keys, values
    if isinstance(result, DynamicSlidingWindowLayer):
        result.cumulative_length = length
    return result


def _batch_layers(layers: tuple[Any, ...], length: int) -> Any:
    def pad_and_stack(states: list[Tensor]) -> Tensor:
        max_length = max(state.shape[-2] for state in states)
        return torch.cat([functional.pad(state, (0, 0, max_length - state.shape[-2], 0)) for state in states])

    keys, values = (
        pad_and_stack([layer.keys for layer in layers]),
        pad_and_stack([layer.values for layer in layers]),
    )
    return _replace_states(layers[0], keys, values, length)


def _extract_sequence(layer: Any, row: int, padding: int, length: int) -> Any:
    """Copy one sequence out of a batched layer, without its padding."""
    tokens = slice(-length, None) if isinstance(layer, DynamicSlidingWindowLayer) else slice(padding, None)
    keys, values = (state[row : row + 1, ..., tokens, :].clone() for state in (layer.keys, layer.values))
    return _replace_states(layer, keys, values, length)

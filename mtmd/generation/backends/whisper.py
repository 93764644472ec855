"""The back end that runs Whisper's decoder, with cross-attention's keys and values as each slot's state."""

from typing import cast

import torch
from torch import Tensor

from mtmd.encoding.runner import inference_context
from mtmd.generation.backends.interface import Backend, BatchItem, get_output_indexes
from mtmd.generation.kv_cache import PAGE_SIZE, PagedKVCache
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.models.text.whisper_decoder import WhisperDecoder


class WhisperBackend(Backend):
    cache: PagedKVCache

    def __init__(self, model: WhisperDecoder, slot_count: int, frame_count: int) -> None:
        self._model, self._device = model, model.table.device
        self.slot_count, self.context = slot_count, len(model.positions)
        num_layers, head_count, head_size = len(model.blocks), model.config.heads, model.config.head_size
        page_shape = num_layers, PAGE_SIZE, 2, head_count, head_size
        state_shape = num_layers, 2, head_count, frame_count, head_size
        self.cache = PagedKVCache(
            slot_count, self.context, page_shape, torch.float32, self._device, state_shape
        )
        self._encoder_outputs: dict[int, Tensor | None] = {}
        """By slot: what its state was computed from."""

    def forward(self, batch: list[BatchItem]) -> Tensor:
        spans = [self.cache.allocate_span(item.slot, item.start, len(item.positions)) for item in batch]
        with inference_context(self._device):
            logits: Tensor = self._model(
                [token_id for item in batch for token_id in cast(list[int], item.inputs[0])],
                [position[0] for item in batch for position in item.positions],
                AttentionMetadata.full([span.length for span in spans], self._device, is_causal=True),
                self.cache.build_layer_updates(spans),
                list(map(self._get_cross_attention_kv, batch)),
                get_output_indexes(batch),
            )
        return logits

    def _get_cross_attention_kv(self, item: BatchItem) -> Tensor:
        state = self.cache.states[item.slot]
        if self._encoder_outputs.get(item.slot) is not item.encoder_output:
            self._encoder_outputs[item.slot] = None  # until every layer is written
            for block, kv in zip(self._model.blocks, state, strict=True):
                block.cross.store_kv(item.encoder_output, kv)
            self._encoder_outputs[item.slot] = item.encoder_output
        return state

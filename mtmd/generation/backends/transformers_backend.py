"""The back end that runs a text model in transformers, with transformers' own KV caches."""

import copy
import sys
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, DynamicLayer

from mtmd.errors import CheckpointError, brief
from mtmd.generation.backends.interface import BackendOptions, BatchItem, LibraryBackend, Tokenizer
from mtmd.generation.backends.transformers_batch import BatchedCache, is_batchable
from mtmd.generation.backends.transformers_utils import suppress_warnings
from mtmd.generation.tokens import InputChunk

_DEFAULT_CONTEXT = 2**17  # recurrent models declare no limit


@dataclass
class _SlotState:
    cache: Any = None
    """None while it is part of the batched cache."""
    length: int = 0
    snapshot: dict[int, Any] = field(default_factory=dict)
    snapshot_length: int = 0


class TransformersBackend(LibraryBackend):
    name = "transformers"

    def __init__(
        self, model: Any, tokenizer: Tokenizer, options: BackendOptions, *, deepstack_layers: int, mrope: int
    ) -> None:
        """The first `deepstack_layers` layers each add a further part of an embedding to their output."""
        super().__init__(options)
        self._model, self._deepstack_layers = model, deepstack_layers
        self.tokenizer, self.mrope_axes, config = tokenizer, mrope, model.config
        self.width = model.get_input_embeddings().embedding_dim * (1 + deepstack_layers)
        self.context = options.context or getattr(config, "max_position_embeddings", _DEFAULT_CONTEXT)
        self.has_bidirectional_images = (
            config.model_type == "gemma3_text"
            or getattr(config, "use_bidirectional_attention", None) == "vision"
        )
        self.needs_state_snapshot = not all(map(_is_truncatable, DynamicCache(config=config).layers))
        self._accepts_positions = "position_ids" in signature(model.get_decoder().forward).parameters
        self._states = [_SlotState() for _ in range(self.slot_count)]
        self._batched_cache: BatchedCache | None = None
        self._batched_slots: list[int] = []

    @torch.inference_mode()
    def save_state_snapshot(self, slot: int) -> None:
        state = self._get_unbatched_state(slot)
        layers = {
            index: layer for index, layer in enumerate(state.cache.layers) if not _is_truncatable(layer)
        }
        state.snapshot, state.snapshot_length = copy.deepcopy(layers), state.length

    @torch.inference_mode()
    def truncate_cache(self, slot: int, length: int) -> int:
        if length >= self._states[slot].length:
            return self._states[slot].length
        state = self._get_unbatched_state(slot)
        if length and not all(map(_is_truncatable, state.cache.layers)):
            length = state.snapshot_length if state.snapshot_length <= length else 0
        if not length:
            self._states[slot] = _SlotState()
            return 0
        for index, layer in enumerate(state.cache.layers):
            if _is_truncatable(layer):  # not by `crop`: after an interrupt, the layers' lengths differ
                layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
            else:
                state.cache.layers[index] = copy.deepcopy(state.snapshot[index])
        state.length = length
        return length

    @torch.inference_mode()
    def prefill(self, item: BatchItem) -> Tensor:
        state = self._get_unbatched_state(item.slot)
        x = torch.cat([self._embed_chunk(chunk) for chunk in item.inputs])
        embeddings, *deepstack = x.chunk(1 + self._deepstack_layers, dim=1)
        inputs: dict[str, Any] = {"cache": state.cache, **self._build_per_layer_inputs([item])}
        if self.has_bidirectional_images and any(isinstance(chunk, Tensor) for chunk in item.inputs):
            inputs["attention_mask"] = self._build_image_masks(item, x[None], state.cache)
        if self.mrope_axes:
            inputs["position_ids"] = torch.tensor(item.positions, device=x.device).T[:, None]
        if deepstack:  # a text token's are zeros, so they can be added at every position
            mask = torch.ones(1, len(x), dtype=torch.bool, device=x.device)
            inputs |= {"deepstack_visual_embeds": deepstack, "visual_pos_masks": mask}
        state.length += len(x)
        [logits], state.cache = self._run_model(embeddings[None], inputs)
        return logits

    @torch.inference_mode()
    def decode(self, items: list[BatchItem]) -> list[Tensor]:
        if (batched := self._batch_caches([item.slot for item in items])) is None:
            return list(map(self.prefill, items))
        table = self._model.get_input_embeddings()
        token_ids = torch.tensor([item.inputs[0] for item in items], device=table.weight.device)
        positions = torch.tensor([item.positions[0] for item in items], device=table.weight.device)
        for item in items:
            self._states[item.slot].length += 1
        inputs = {
            "cache": batched.cache,
            "position_ids": positions.T[..., None] if self.mrope_axes else positions[:, :1],
            "attention_mask": batched.build_attention_mask(self._get_batched_lengths(), token_ids.device),
            **self._build_per_layer_inputs(items),
        }
        logits, batched.cache = self._run_model(table(token_ids), inputs)
        return logits

    def _batch_caches(self, slots: list[int]) -> BatchedCache | None:
        """Return these slots' batched cache, or None if they must run in turn, as with recurrent layers."""
        if slots == self._batched_slots:
            return self._batched_cache
        self._unbatch_caches()
        states = [self._states[slot] for slot in slots]
        can_batch = all(state.length and all(map(is_batchable, state.cache.layers)) for state in states)
        if len(states) > 1 and self._accepts_positions and can_batch:
            self._batched_cache = BatchedCache([s.cache for s in states], [s.length for s in states])
            self._batched_slots = slots
            for state in states:
                state.cache = None
        return self._batched_cache

    def _unbatch_caches(self) -> None:
        if self._batched_cache is not None:
            caches = self._batched_cache.split(self._get_batched_lengths())
            for slot, cache in zip(self._batched_slots, caches, strict=True):
                self._states[slot].cache = cache
        self._batched_cache, self._batched_slots = None, []

    def _get_batched_lengths(self) -> list[int]:
        return [self._states[slot].length for slot in self._batched_slots]

    def _get_unbatched_state(self, slot: int) -> _SlotState:
        if slot in self._batched_slots:
            self._unbatch_caches()
        return self._states[slot]

    def _run_model(self, embeddings: Tensor, inputs: dict[str, Any]) -> tuple[list[Tensor], Any]:
        """Return each sequence's last logits, and the cache."""
        try:
            with suppress_warnings():
                output = self._model(inputs_embeds=embeddings, use_cache=True, logits_to_keep=1, **inputs)
        except (RuntimeError, IndexError, ValueError) as error:  # inconsistent settings, or no memory
            raise CheckpointError(f"transformers cannot run the text model: {brief(error)}") from error
        return list(output.logits[:, -1].float().cpu()), output.cache

    def _embed_chunk(self, chunk: InputChunk) -> Tensor:
        table = self._model.get_input_embeddings()
        if isinstance(chunk, Tensor):
            return chunk.to(table.weight)
        embeddings = table(torch.tensor(chunk, device=table.weight.device))
        return functional.pad(embeddings, (0, self.width - embeddings.shape[1]))

    def _build_image_masks(self, item: BatchItem, embeddings: Tensor, cache: Any) -> Any:
        """Return Gemma's own masks, in which each chunk of embeddings is one bidirectional block."""
        decoder, block_ids = self._model.get_decoder(), [-1] * item.start
        for index, chunk in enumerate(item.inputs):
            block_ids += [index if isinstance(chunk, Tensor) else -1] * len(chunk)
        positions = torch.arange(item.start, len(block_ids), device=embeddings.device)[None]
        create_masks = sys.modules[type(decoder).__module__].create_masks_for_vision_model
        return create_masks(
            decoder.config, embeddings, None, cache, positions, positions.new_tensor([block_ids])
        )

    def _build_per_layer_inputs(self, items: list[BatchItem]) -> dict[str, Tensor]:
        """The small Gemma 4 looks each token up for every layer. An image's tokens count as padding."""
        decoder = self._model.get_decoder()
        if not getattr(decoder.config, "hidden_size_per_layer_input", None):
            return {}
        padding = [decoder.config.pad_token_id]
        rows = [
            [t for c in i.inputs for t in (padding * len(c) if isinstance(c, Tensor) else c)] for i in items
        ]
        token_ids = torch.tensor(rows, device=decoder.get_input_embeddings().weight.device)
        return {"per_layer_inputs": decoder.get_per_layer_inputs(token_ids, None)}


def _is_truncatable(layer: object) -> bool:
    return type(layer) is DynamicLayer

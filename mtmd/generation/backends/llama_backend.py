"""The back end that runs a GGUF text model in llama.cpp."""

import ctypes
import os
import weakref
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from mtmd.checkpoint.formats.gguf_reader import read_header
from mtmd.errors import CheckpointError, Hint, PromptError
from mtmd.generation.backends.interface import BackendOptions, BatchItem, LibraryBackend
from mtmd.generation.backends.llama_runtime import (
    ModelLifetime,
    build_model_params,
    capture_log,
    get_first_error,
)
from mtmd.generation.backends.llama_tokenizer import LlamaTokenizer
from mtmd.generation.tokens import InputChunk
from mtmd.layers.text_rope import Position
from mtmd.progress import progress_bar

_BATCH_SIZE = 512
_IMAGE_BATCH_SIZE = 1120  # the largest image of Gemma 4
_INITIAL_CAPACITY = 4096
_ALL_LAYERS: Any = 0
_UNTRUNCATABLE_LAYERS: Any = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: recurrent and sliding-window layers
_MROPE_TYPES = (8, 40)  # MROPE and IMROPE
_FLASH = {None: -1, False: 0, True: 1}
_Entry = tuple[int, Any, Position]
"""A slot, a token ID or one token's embedding, and its position."""


@dataclass
class _SlotState:
    positions: list[Position] = field(default_factory=list)
    snapshot: Any = None
    snapshot_length: int = 0


class LlamaBackend(LibraryBackend):
    """Its slots share one llama.cpp context, which grows with use, since a full context rarely fits."""

    name = "llama.cpp"

    def __init__(self, path: Path, options: BackendOptions) -> None:
        super().__init__(options)
        capture_log()
        llama_cpp.llama_backend_init()
        self._model_params = build_model_params(options)
        self._model = _load_model(path, self._model_params, options)
        self._context_cleanup, self._lifetime = ExitStack(), ModelLifetime()
        self.tokenizer = LlamaTokenizer(self._model, self._lifetime)
        # A reply's tokenizer may outlive this. At exit too, since Metal asserts then that nothing is left.
        weakref.finalize(
            self.tokenizer, self._lifetime.close, partial(_free_model, self._context_cleanup, self._model)
        )
        self.width = llama_cpp.llama_model_n_embd_inp(self._model)
        llama_cpp.llama_model_meta_val_str(
            self._model, b"general.architecture", kind := ctypes.create_string_buffer(64), 64
        )
        axes = 4 if kind.value == b"hunyuan_vl" else 3
        self.mrope_axes = axes * (llama_cpp.llama_model_rope_type(self._model) in _MROPE_TYPES)
        self.context = options.context or llama_cpp.llama_model_n_ctx_train(self._model)
        self.has_bidirectional_images = _has_bidirectional_images(path)
        ubatch_size = options.ubatch_size or (
            _IMAGE_BATCH_SIZE if self.has_bidirectional_images else _BATCH_SIZE
        )
        # llama.cpp aborts unless a batch holds one token of every slot.
        self._batch_size = max(options.batch_size or max(ubatch_size, _BATCH_SIZE), options.parallel)
        self._ubatch_size = min(ubatch_size, self._batch_size)
        is_hybrid = llama_cpp.llama_model_is_hybrid(self._model)
        self._is_recurrent = is_hybrid or llama_cpp.llama_model_is_recurrent(self._model)
        self._window = llama_cpp.llama_model_n_swa(self._model)
        self.needs_state_snapshot = self._is_recurrent or self._window > 0
        self._options = options
        self._slot_states = [_SlotState() for _ in range(self.slot_count)]
        self._llama_context: Any = None
        self._batch: Any = None
        self._capacity = 0

    def reserve_tokens(self, lengths: Mapping[int, int]) -> None:
        total = sum(max(lengths.get(n, 0), len(state.positions)) for n, state in enumerate(self._slot_states))
        if total <= self._capacity:
            return
        with self._lifetime.acquire():
            used = [(slot, state) for slot, state in enumerate(self._slot_states) if state.positions]
            saved = [self._export_state(slot, _ALL_LAYERS) for slot, _ in used]
            self._slot_states = [_SlotState() for _ in self._slot_states]  # until each is back
            self._create_context(min(self.slot_count * self.context, max(_INITIAL_CAPACITY, 2 * total)))
            for (slot, state), data in zip(used, saved, strict=True):
                if self._import_state(slot, data, _ALL_LAYERS):
                    self._slot_states[slot] = state

    def save_state_snapshot(self, slot: int) -> None:
        slot_state = self._slot_states[slot]
        with self._lifetime.acquire():
            slot_state.snapshot, slot_state.snapshot_length = (
                self._export_state(slot, _UNTRUNCATABLE_LAYERS),
                len(slot_state.positions),
            )

    def truncate_cache(self, slot: int, length: int) -> int:
        slot_state = self._slot_states[slot]
        if length >= len(slot_state.positions):
            return len(slot_state.positions)
        # llama.cpp truncates by time position, which an image's tokens share.
        time = slot_state.positions[length][0]
        length = bisect_left(slot_state.positions, (time,))
        with self._lifetime.acquire():
            memory: Any = llama_cpp.llama_get_memory(self._llama_context)
            if length and not self._can_truncate(memory, slot, time):
                has_snapshot = 0 < slot_state.snapshot_length <= length
                is_restored = has_snapshot and self._import_state(
                    slot, slot_state.snapshot, _UNTRUNCATABLE_LAYERS
                )
                length = slot_state.snapshot_length if is_restored else 0
            if not length or not llama_cpp.llama_memory_seq_rm(
                memory, slot, slot_state.positions[length][0], -1
            ):
                llama_cpp.llama_memory_seq_rm(memory, slot, -1, -1)
                length = 0
        if length < slot_state.snapshot_length:
            slot_state.snapshot, slot_state.snapshot_length = None, 0
        del slot_state.positions[length:]
        return length

    def prefill(self, item: BatchItem) -> Tensor:
        image_size = max((len(chunk) for chunk in item.inputs if isinstance(chunk, Tensor)), default=0)
        if self.has_bidirectional_images and image_size > self._ubatch_size:
            raise PromptError(
                f"an image has {image_size} tokens, and llama.cpp reads {self._ubatch_size} at once",
                Hint("lower {}", "image_max_tokens"),
                Hint("raise {}", "batch_sizes"),
            )
        batches = list(self._iter_batches(item.slot, item.inputs, iter(item.positions)))
        for entries, is_causal in batches:
            logits = self._run_batch(
                entries, [len(entries) - 1] if entries is batches[-1][0] else [], is_causal
            )
        return logits[0]

    def decode(self, items: list[BatchItem]) -> list[Tensor]:
        return self._run_batch(
            [(item.slot, item.inputs[0][0], item.positions[0]) for item in items], range(len(items))
        )

    def _iter_batches(
        self, slot: int, chunks: Sequence[InputChunk], positions: Iterator[Position]
    ) -> Iterator[tuple[list[_Entry], bool]]:
        """Yield each batch, and whether it is causal.

        llama.cpp's causal mask goes by position. Where two of Qwen2.5-VL's frames share a time, it would
        hide a part of the first from the second, so the second's tokens go one by one with no mask.
        """
        furthest = max(self._slot_states[slot].positions, default=(-1, -1, -1))
        for chunk in chunks:
            is_causal, batch = (
                not (self.has_bidirectional_images and isinstance(chunk, Tensor)),
                list[_Entry](),
            )
            for token in chunk.contiguous().numpy() if isinstance(chunk, Tensor) else chunk:
                is_behind = (position := next(positions)) <= furthest
                if batch and (is_behind or len(batch) == self._batch_size):
                    yield batch, is_causal
                    batch = []
                if is_behind:
                    yield [(slot, token, position)], False
                else:
                    batch.append((slot, token, furthest := position))
            if batch:
                yield batch, is_causal

    def _can_truncate(self, memory: Any, slot: int, time: int) -> bool:
        """Return whether the cache can be truncated to `time`. A sliding window keeps an extra batch."""
        if self._is_recurrent or not self._window:
            return not self._is_recurrent
        return bool(0 <= llama_cpp.llama_memory_seq_pos_min(memory, slot) <= max(0, time - self._window))

    def _export_state(self, slot: int, flags: Any) -> Any:
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size_ext(self._llama_context, slot, flags))()
        llama_cpp.llama_state_seq_get_data_ext(self._llama_context, state, len(state), slot, flags)
        return state

    def _import_state(self, slot: int, state: Any, flags: Any) -> bool:
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(self._llama_context, state, len(state), slot, flags)
        )

    def _run_batch(
        self, entries: list[_Entry], output_indexes: Sequence[int], is_causal: bool = True
    ) -> list[Tensor]:
        """Run one batch, and return the logits at `output_indexes`."""
        with self._lifetime.acquire():
            llama_cpp.llama_set_causal_attn(self._llama_context, is_causal)
            llama_cpp.llama_batch_ext_clear(self._batch)
            for entry in entries:
                self._add_token(*entry)
            for index in output_indexes:
                llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, True)
            if llama_cpp.llama_process(self._llama_context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch):
                raise PromptError(f"llama.cpp could not process the prompt: {get_first_error()}")
            pointers: list[Any] = [
                llama_cpp.llama_get_logits_ith(self._llama_context, index) for index in output_indexes
            ]
            return [
                torch.from_numpy(np.ctypeslib.as_array(p, (self.tokenizer.size,)).copy()) for p in pointers
            ]

    def _add_token(self, slot: int, token: Any, position: Position) -> None:
        if isinstance(token, int):
            index = llama_cpp.llama_batch_ext_add_token(self._batch, slot, token)
        else:
            embedding = llama_cpp.llama_embd(
                token.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(token)
            )
            index = llama_cpp.llama_batch_ext_add_embd(self._batch, slot, embedding)
        if index < 0:
            raise PromptError(f"llama.cpp rejected the prompt: {get_first_error()}")
        position_array: Any = (llama_cpp.llama_pos * 4)(*position)
        llama_cpp.llama_batch_ext_set_pos(self._batch, index, position_array)
        self._slot_states[slot].positions.append(position)

    def _create_context(self, tokens: int) -> None:
        self._context_cleanup.close()
        self._capacity = 0
        capture_log()
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = tokens, self._batch_size, self._ubatch_size
        params.n_threads = params.n_threads_batch = self._options.threads or torch.get_num_threads()
        params.n_seq_max, params.kv_unified = self.slot_count, True
        params.swa_full = False  # or sliding-window layers keep the whole context
        params.flash_attn_type = _FLASH[self._options.flash_attention]
        params.type_k = gguf.GGMLQuantizationType[(self._options.cache_type_k or "f16").upper()]
        params.type_v = gguf.GGMLQuantizationType[(self._options.cache_type_v or "f16").upper()]
        self._llama_context = llama_cpp.llama_init_from_model(self._model, params)
        if not self._llama_context:
            raise CheckpointError(f"llama.cpp cannot make a context of {tokens} tokens: {get_first_error()}")
        self._context_cleanup.callback(llama_cpp.llama_free, self._llama_context)
        self._batch = llama_cpp.llama_batch_ext_init(self._llama_context)
        self._context_cleanup.callback(llama_cpp.llama_batch_ext_free, self._batch)
        self._capacity = tokens


def _has_bidirectional_images(path: Path) -> bool:
    """True for Gemma, except the small Gemma 4 with per-layer embeddings. The file has no key for it."""
    metadata = read_header(path, with_tensors=False).metadata
    is_small = metadata.get("gemma4.embedding_length_per_layer_input")
    return metadata.get("general.architecture") in ("gemma3", "gemma4") and not is_small


def _load_model(path: Path, params: Any, options: BackendOptions) -> Any:
    with progress_bar("loading the text model", 1.0, options.progress) as bar:

        def report_progress(fraction: float, _: object) -> bool:
            bar.update(fraction - bar.n)
            return True

        params.progress_callback = llama_cpp.llama_progress_callback(report_progress)
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise CheckpointError(f"llama.cpp cannot load it: {get_first_error()}")
    return model


def _free_model(session: ExitStack, model: Any) -> None:
    session.close()
    llama_cpp.llama_model_free(model)

"""Continuous batching: decides which tokens of which sequences form the next batch. It runs no model."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from torch import Tensor

from mtmd.errors import Hint, PromptError
from mtmd.generation.backends.interface import Backend
from mtmd.generation.kv_cache import PAGE_SIZE, count_pages
from mtmd.generation.sequence import Sequence
from mtmd.generation.tokens import MediaToken, Token, compute_position_ids
from mtmd.layers.text_rope import Position

MAX_UNREAD_TOKENS = 16  # a sequence pauses while its consumer is this far behind
MAX_SHARED_BATCH_TOKENS = 256  # the token budget while other sequences may be waiting for the step
MIN_PREFILL_TOKENS = 32  # of the budget, however many sequences are decoding
MIN_AWAITED_PREFIX = 16  # a new sequence waits for another to compute this many common tokens
# Templates rewrite a past turn's opening, to drop its <think>. That lies within this many tokens of the end.
SNAPSHOT_MARGIN = 32
MAX_DECODE_TOKENS = 12  # drafts fill a step up to this, since a smaller step is memory-bound
FREE_DECODE_TOKENS = 3  # a step with this many takes hardly longer than with one


@dataclass(eq=False)
class Slot:
    """One sequence's part of the KV cache. It outlives the sequence, for the conversation's next turn."""

    index: int
    sequence: Sequence | None = None
    cached_tokens: list[Token] = field(default_factory=list)
    """What the cache is certain to hold, even after an interrupted step."""
    positions: list[Position] = field(default_factory=list)
    encoder_output: Tensor | None = None
    snapshot_length: int = 0
    """The length at which a state snapshot is still to be saved, or 0."""
    runs_alone: bool = False
    """Set when its batch has failed, to find the sequence that caused the error."""
    last_assigned: int = 0
    last_prefilled: int = 0


class ScheduledChunk(NamedTuple):
    """The tokens that one sequence contributes to a batch."""

    slot: Slot
    sequence: Sequence
    start: int
    tokens: list[Token]
    """When decoding: its last token, and then any draft."""
    positions: list[Position]
    output_count: int
    """The number of last tokens whose logits are needed."""


class Scheduler:
    """Assigns sequences to slots, and fills each batch with decoding first and prefill second."""

    def __init__(self, backend: Backend, *, enable_prefix_caching: bool) -> None:
        self._backend, self._cache = backend, backend.cache
        self._enable_prefix_caching = enable_prefix_caching
        self._slots = [Slot(index) for index in range(backend.slot_count)]
        self._sequences: dict[Sequence, None] = {}
        self._clock = count(1)

    def add_sequence(self, sequence: Sequence) -> None:
        """Any thread may call this, even during a step."""
        self._sequences[sequence] = None

    def schedule(self) -> list[ScheduledChunk]:
        self._release_finished()
        runnable = [
            s for s in list(self._sequences) if not s.is_streamed or s.unread_count < MAX_UNREAD_TOKENS
        ]
        self._assign_slots(runnable)
        slots = {slot.sequence: slot for slot in self._slots}
        active = {slots[sequence]: sequence for sequence in runnable if sequence in slots}
        active = next(({slot: active[slot]} for slot in active if slot.runs_alone), active)
        try:
            self._fit_capacity(active)
            self._prepare_cache(active)
            return self._fill_batch(active)
        except Exception as error:  # the cache cannot grow, or cannot save its state
            for sequence in active.values():
                sequence.error = error
            return []

    def commit_tokens(self, batch: list[ScheduledChunk]) -> None:
        """Record what a step has cached, without its rejected drafts. Until then, a step can be repeated."""
        for slot, sequence, start, tokens, positions, _ in batch:
            accepted_count = min(len(tokens), len(sequence.tokens) - 1 - start)
            slot.positions += positions[:accepted_count]
            slot.cached_tokens += tokens[:accepted_count]
            slot.runs_alone = False
        self._release_finished()

    def fail_batch(self, batch: list[ScheduledChunk], error: Exception) -> None:
        """An error ends a sequence only if it recurs when that sequence runs alone."""
        for chunk in batch:
            chunk.slot.runs_alone = len(batch) > 1
        if len(batch) == 1:
            batch[0].sequence.error = error

    def _release_finished(self) -> None:
        for sequence in [sequence for sequence in list(self._sequences) if sequence.is_finished]:
            del self._sequences[sequence]
        for slot in self._slots:
            if slot.sequence and slot.sequence not in self._sequences:
                self._release_slot(slot, len(slot.cached_tokens) * self._enable_prefix_caching)

    def _release_slot(self, slot: Slot, kept_length: int) -> None:
        del slot.cached_tokens[kept_length:]
        self._cache.truncate_cache(slot.index, kept_length)
        slot.sequence = None

    def _assign_slots(self, runnable: list[Sequence]) -> None:
        """A sequence that finds no free slot waits, or preempts one whose stream is not being consumed."""
        assigned = {slot.sequence for slot in self._slots}
        for sequence in (sequence for sequence in runnable if sequence not in assigned):
            candidates = [slot for slot in self._slots if not slot.sequence]
            # A preempted sequence is recomputed, so only one whose consumer is waiting preempts.
            if not candidates and not sequence.unread_count:
                candidates = [slot for slot in self._slots if slot.sequence not in runnable]
            if candidates:
                slot, prefix_length = _choose_slot(candidates, sequence)
                del slot.cached_tokens[min(prefix_length, len(sequence.tokens) - 1) :]
                slot.snapshot_length = self._cache.needs_state_snapshot * _find_snapshot_length(
                    sequence.tokens
                )
                slot.encoder_output, slot.last_assigned = sequence.encoder_output, next(self._clock)
                slot.sequence, slot.runs_alone = sequence, False

    def _fit_capacity(self, active: dict[Slot, Sequence]) -> None:
        """Evict inactive slots, oldest first, and then preempt the newest sequences, until the rest fit."""
        lengths = {
            slot: len(s.tokens) + _limit_draft(s, 1) if (s := slot.sequence) else len(slot.cached_tokens)
            for slot in self._slots
        }
        excess = sum(map(count_pages, lengths.values())) - self._cache.page_capacity
        inactive = sorted((s for s in self._slots if s not in active), key=lambda slot: slot.last_assigned)
        for slot in [*inactive, *reversed(active)] if excess > 0 else ():
            if list(active) == [slot]:
                capacity = PAGE_SIZE * self._cache.page_capacity
                message = (
                    f"the sequence has {lengths[slot]} tokens, and the KV cache has memory for {capacity}"
                )
                raise PromptError(message, Hint("lower {}", "image_max_tokens"))
            self._release_slot(slot, 0)
            active.pop(slot, None)
            if (excess := excess - count_pages(lengths[slot])) <= 0:
                return

    def _prepare_cache(self, active: dict[Slot, Sequence]) -> None:
        self._cache.reserve_tokens({slot.index: len(sequence.tokens) for slot, sequence in active.items()})
        for slot, sequence in list(active.items()):
            length = self._cache.truncate_cache(slot.index, len(slot.cached_tokens))
            del slot.cached_tokens[length:], slot.positions[length:]
            if sequence.cached_token_count is not None:
                continue
            if self._cache.supports_prefix_sharing and not self._share_prefix(slot, sequence, active):
                del active[slot]
            else:
                sequence.cached_token_count = len(slot.cached_tokens)

    def _share_prefix(self, slot: Slot, sequence: Sequence, active: dict[Slot, Sequence]) -> bool:
        """Take the longest cached prefix. Return False if another sequence is computing a longer one."""
        prompt = sequence.tokens[:-1]
        lengths = {other: _count_common_tokens(other.cached_tokens, prompt) for other in self._slots}
        length = lengths[source := max(lengths, key=lengths.__getitem__)]
        started = (other for other in active.values() if other.cached_token_count is not None)
        if any(
            _count_common_tokens(other.tokens, prompt) >= length + MIN_AWAITED_PREFIX for other in started
        ):
            return False
        if length > len(slot.cached_tokens):
            slot.cached_tokens = []
            self._cache.share_prefix(source.index, slot.index, length)
            slot.positions = source.positions[:length]
            slot.cached_tokens = prompt[:length]
        return True

    def _fill_batch(self, active: dict[Slot, Sequence]) -> list[ScheduledChunk]:
        decoding = {
            slot: sequence
            for slot, sequence in active.items()
            if len(sequence.tokens) - len(slot.cached_tokens) == 1 and isinstance(sequence.tokens[-1], int)
        }
        batch = [self._schedule_decode(slot, sequence, len(decoding)) for slot, sequence in decoding.items()]
        budget = self._backend.max_batch_tokens
        if len(active) > 1 or any(sequence.use_chunked_prefill for sequence in active.values()):
            budget = min(budget, MAX_SHARED_BATCH_TOKENS)
        if batch:
            budget = max(budget - sum(len(chunk.tokens) for chunk in batch), MIN_PREFILL_TOKENS)
        for slot in sorted((s for s in active if s not in decoding), key=lambda slot: slot.last_prefilled):
            if budget > 0:
                batch.append(self._schedule_prefill(slot, active[slot], budget))
                budget -= len(batch[-1].tokens)
        return batch

    def _schedule_decode(self, slot: Slot, sequence: Sequence, decode_count: int) -> ScheduledChunk:
        tokens = sequence.tokens[-1:]
        if sequence.proposer:
            free_count = max(0, FREE_DECODE_TOKENS // decode_count - 1)
            max_count = _limit_draft(sequence, decode_count)
            tokens += sequence.proposer.propose_tokens(sequence.tokens, max_count, free_count)
        return self._create_chunk(slot, sequence, tokens, len(tokens))

    def _schedule_prefill(self, slot: Slot, sequence: Sequence, budget: int) -> ScheduledChunk:
        start, slot.last_prefilled = len(slot.cached_tokens), next(self._clock)
        end = min(
            start + budget, slot.snapshot_length if start < slot.snapshot_length else len(sequence.tokens)
        )
        if self._backend.has_bidirectional_images and isinstance(
            last := sequence.tokens[end - 1], MediaToken
        ):
            end += last.span.stop - 1 - last.offset
        if 0 < slot.snapshot_length <= start:
            self._cache.save_state_snapshot(slot.index)
            slot.snapshot_length = 0
        return self._create_chunk(
            slot, sequence, sequence.tokens[start:end], int(end == len(sequence.tokens))
        )

    def _create_chunk(
        self, slot: Slot, sequence: Sequence, tokens: list[Token], outputs: int
    ) -> ScheduledChunk:
        positions = compute_position_ids(slot.positions, tokens, self._backend.mrope_axes)
        return ScheduledChunk(slot, sequence, len(slot.cached_tokens), tokens, positions, outputs)


def _limit_draft(sequence: Sequence, decode_count: int) -> int:
    """Return the maximum length of a draft, in a step in which `decode_count` sequences decode."""
    remaining_count = sequence.max_new_tokens - sequence.generated_count
    return min(MAX_DECODE_TOKENS // decode_count, remaining_count) - 1 if sequence.proposer else 0


def _choose_slot(slots: list[Slot], sequence: Sequence) -> tuple[Slot, int]:
    """Return a slot and its reusable length. A short common prefix is no reason to end a conversation."""
    compatible = [slot for slot in slots if slot.encoder_output is sequence.encoder_output]
    lengths = {slot: _count_common_tokens(slot.cached_tokens, sequence.tokens) for slot in compatible}
    similar = [
        slot
        for slot in compatible
        if 2 * lengths[slot] > min(len(slot.cached_tokens), len(sequence.tokens))
        or sequence.encoder_output is not None
    ]
    slot = max(similar, key=lengths.__getitem__) if similar else min(slots, key=lambda s: s.last_assigned)
    return slot, lengths.get(slot, 0)


def _find_snapshot_length(tokens: list[Token]) -> int:
    """Return the length at which to snapshot a new prompt, which is after its last media, or 0 for none."""
    if isinstance(tokens[-1], MediaToken):
        return 0
    start = max(0, len(tokens) - SNAPSHOT_MARGIN)
    return max((i + 1 for i in range(start, len(tokens)) if isinstance(tokens[i], MediaToken)), default=start)


def _count_common_tokens(first: list[Token], second: list[Token]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))

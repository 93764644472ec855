"""The generation loop: schedule, execute, sample, commit.

The engine has no thread of its own. A consumer that needs a token runs the next step, for every sequence.
"""

import threading
from collections.abc import Generator, Iterable
from itertools import accumulate, count
from typing import cast

from torch import Tensor

from mtmd.generation.backends.interface import Backend, BatchItem
from mtmd.generation.sampler import LogitsProcessor, Sampler, select_rows
from mtmd.generation.scheduler import ScheduledChunk, Scheduler
from mtmd.generation.sequence import Sequence
from mtmd.generation.tokens import build_input_chunks
from mtmd.interruption import raise_if_cancelled


class GenerationEngine:
    """Runs any number of sequences on one back end. Threads may share it."""

    def __init__(
        self,
        backend: Backend,
        logits_processors: Iterable[LogitsProcessor] = (),
        *,
        enable_prefix_caching: bool = True,
    ) -> None:
        self.backend, self.sampler = backend, Sampler(logits_processors)
        self.scheduler = Scheduler(backend, enable_prefix_caching=enable_prefix_caching)
        # `with` releases a native lock on KeyboardInterrupt. A flag or a Condition can be left set.
        self._step_lock = threading.RLock()

    def add_request(self, sequence: Sequence) -> None:
        self.scheduler.add_sequence(sequence)

    def abort(self, sequence: Sequence) -> None:
        sequence.is_aborted, sequence.embeddings = True, {}

    def step(self) -> None:
        """Run one batch. An error goes to the sequence that it concerns, whichever thread ran the step."""
        with self._step_lock:
            if not (batch := self.scheduler.schedule()):
                return
            try:
                self._append_tokens(batch, self.backend.forward(list(map(_build_item, batch))))
            except Exception as error:
                self.scheduler.fail_batch(batch, error)
            else:
                self.scheduler.commit_tokens(batch)

    def iter_tokens(self, sequence: Sequence) -> Generator[int | None, None, None]:
        """Run a request, and yield its tokens. None marks a point at which the caller may do other work."""
        try:
            self.add_request(sequence)
            yield None  # so that requests that start together share their first batch
            while not sequence.is_finished or sequence.unread_count:
                if not sequence.unread_count:
                    with self._step_lock:
                        if not sequence.unread_count:  # another thread's step may have produced one
                            self.step()
                if sequence.unread_count:
                    sequence.read_count += 1
                    yield cast(int, sequence.tokens[sequence.prompt_length + sequence.read_count - 1])
                else:
                    yield None
            if sequence.error:
                raise sequence.error
        finally:
            self.abort(sequence)

    def run_request(self, sequence: Sequence) -> Generator[None, None, Sequence]:
        """Like `iter_tokens`, for a caller that needs only the finished sequence."""
        sequence.is_streamed = False
        for _ in self.iter_tokens(sequence):
            raise_if_cancelled()
            yield
        return sequence

    def _append_tokens(self, batch: list[ScheduledChunk], outputs: Tensor) -> None:
        """Sample a token for each sequence, and again for each whose draft has predicted that token."""
        first_rows = accumulate((chunk.output_count for chunk in batch), initial=0)
        pending = []
        for chunk, row in zip(batch, first_rows, strict=False):
            if chunk.output_count and chunk.sequence.is_pooling:
                chunk.sequence.pooled_output = outputs[row].clone()
            elif chunk.output_count:
                pending.append((chunk, row))
        for index in count(1):
            if not (pending := [(chunk, row) for chunk, row in pending if not chunk.sequence.is_finished]):
                return
            logits = select_rows(outputs, [row for _, row in pending])
            self.sampler.append_tokens(logits, [chunk.sequence for chunk, _ in pending])
            pending = [
                (chunk, row + 1)
                for chunk, row in pending
                if index < chunk.output_count and chunk.tokens[index] == chunk.sequence.tokens[-1]
            ]


def _build_item(chunk: ScheduledChunk) -> BatchItem:
    inputs = build_input_chunks(chunk.tokens, chunk.sequence.embeddings)
    encoder_output = chunk.sequence.encoder_output
    return BatchItem(
        chunk.slot.index, chunk.start, inputs, chunk.positions, chunk.output_count, encoder_output
    )

"""Batching across the server's requests."""

import asyncio
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Protocol

from prometheus_client import Counter, Histogram
from torch import Tensor

from mtmd.encoding.batching import PatchBatch
from mtmd.encoding.cache import EmbeddingCache, OpenedMedia
from mtmd.errors import Error, or_raise
from mtmd.interruption import CancelledError, stopping_when
from mtmd.types import MediaKey

_Results = Mapping[MediaKey, Tensor | Exception]
STREAM_DECODER_COUNT = 4


class EncoderMetrics(Protocol):
    batches: Histogram
    cache_hits: Counter
    tokens: Counter


@dataclass(eq=False)
class _Batch:
    """Small images that share one forward call, or one item that may need many."""

    keys: set[MediaKey]
    is_stream: bool
    """Audio or video, whose decoding time is unbounded, so it is decoded off the compute thread."""
    steps: Generator[bool, None, dict[MediaKey, Tensor | Error]] = field(init=False)
    is_decoded: bool = False
    """Whether the input of the next forward call is ready."""
    decode_future: Future[_Results | None] | None = None
    """The decoding step that is in progress."""
    is_cancelled: bool = False
    progress: float = 0

    def advance(self, fraction: float) -> None:
        self.progress += fraction


class EncoderBatcher:
    """Schedules the tower's forward calls, and wakes each request when its embeddings are ready.

    It alternates between the smallest item and the oldest, so that no item starves.
    """

    def __init__(
        self,
        cache: EmbeddingCache,
        compute: Executor,
        stream_decoders: Executor,
        metrics: EncoderMetrics,
        is_generating: Callable[[], bool],
    ) -> None:
        self._stream_decoders = stream_decoders
        self.cache, self._compute, self._metrics, self._is_generating = cache, compute, metrics, is_generating
        self._waiting: dict[asyncio.Future[Tensor | Exception], OpenedMedia] = {}
        self._started: list[_Batch] = []
        self._worker: asyncio.Task[None] | None = None

    async def encode(self, items: Sequence[OpenedMedia]) -> dict[MediaKey, Tensor]:
        futures = [self._enqueue(item) for item in items]
        self._start_worker()
        try:
            return {item.key: or_raise(await future) for item, future in zip(items, futures, strict=True)}
        finally:
            for future in futures:  # a cancelled request's items are not encoded
                self._waiting.pop(future, None)
            self._cancel_unrequested()

    def get_progress(self, keys: Collection[MediaKey]) -> float:
        fractions = {item.key: 0.0 for item in self._waiting.values()}
        fractions |= {key: batch.progress for batch in self._started for key in batch.keys}
        encoded_patches = sum(fractions.get(key, 1) * key.layout.patches for key in keys)
        return encoded_patches / max(1, sum(key.layout.patches for key in keys))

    def _start_worker(self) -> None:
        if self._waiting and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._run_worker())

    def _enqueue(self, item: OpenedMedia) -> asyncio.Future[Tensor | Exception]:
        future: asyncio.Future[Tensor | Exception] = asyncio.get_running_loop().create_future()
        if (values := self.cache.lookup(item)) is None:
            self._waiting[future] = item
        else:
            if item.cache_key:  # an embedding that the client sent is not a cache hit
                self._metrics.cache_hits.inc()
            future.set_result(values)
        return future

    def _cancel_unrequested(self) -> None:
        requested_keys = {item.key for item in self._waiting.values()}
        for batch in [batch for batch in self._started if not batch.keys & requested_keys]:
            batch.is_cancelled = True
            self._started.remove(batch)
            if batch.decode_future is None:  # otherwise `_finish_decoding` closes it
                self._compute.submit(batch.steps.close)  # queued behind any running forward call

    async def _run_worker(self) -> None:
        for prefer_smallest in cycle((True, False)):
            if not (items := self._get_runnable_items()):
                return
            first = min(items, key=_count_patches) if prefer_smallest else items[0]
            batch = self._get_or_create_batch(first, items)
            if batch.is_stream and not batch.is_decoded:
                self._start_decoding(batch)
                continue
            results, seconds = await asyncio.wrap_future(self._compute.submit(self._run_forward, batch))
            self._publish_results(results)
            # A decode step is far shorter than a forward call, so replies get equal time, not one step.
            deadline = time.monotonic() + seconds
            while self._waiting and self._is_generating() and time.monotonic() < deadline:
                await asyncio.sleep(0.005)

    def _get_runnable_items(self) -> list[OpenedMedia]:
        """Exclude the streams that are being decoded, and those that would wait for a decoder thread."""
        decoding = {key for batch in self._started if batch.decode_future for key in batch.keys}
        decoded = {key for batch in self._started if batch.is_decoded for key in batch.keys}
        has_idle_decoder = len(decoding) < STREAM_DECODER_COUNT
        return [
            item
            for item in self._waiting.values()
            if item.key not in decoding and (has_idle_decoder or item.key in decoded or not _is_stream(item))
        ]

    def _start_decoding(self, batch: _Batch) -> None:
        batch.decode_future = self._stream_decoders.submit(self._run_step, batch)
        future = asyncio.wrap_future(batch.decode_future)
        future.add_done_callback(lambda done: self._finish_decoding(batch, done.result()))

    def _finish_decoding(self, batch: _Batch, results: _Results | None) -> None:
        batch.decode_future = None
        if batch.is_cancelled:
            self._compute.submit(batch.steps.close)
        self._publish_results(results)
        self._start_worker()

    def _publish_results(self, results: _Results | None) -> None:
        for future, item in list(self._waiting.items()):
            if results and item.key in results:
                del self._waiting[future]
                if not future.done():
                    future.set_result(results[item.key])
        self._cancel_unrequested()

    def _get_or_create_batch(self, first: OpenedMedia, items: list[OpenedMedia]) -> _Batch:
        started = {key: batch for batch in self._started for key in batch.keys}
        if first.key in started:
            return started[first.key]
        selected = PatchBatch(self.cache.pipeline.batch_patches, [first], _count_patches(first))
        keys = {first.key}
        for item in () if _is_stream(first) else items:  # only items that fit, so that the tower runs once
            is_candidate = not _is_stream(item) and item.key not in started and item.key not in keys
            if is_candidate and selected.patch_count + _count_patches(item) <= selected.capacity:
                selected.add(item, _count_patches(item))
                keys.add(item.key)
        self._metrics.batches.observe(len(keys))
        self._started.append(batch := _Batch(keys, _is_stream(first)))
        batch.steps = self.cache.iter_batches(selected.items, batch.advance)
        return batch

    def _run_forward(self, batch: _Batch) -> tuple[_Results | None, float]:
        """Return the results, or None before the last forward call, and the elapsed seconds."""
        start = time.monotonic()
        results = None if batch.is_decoded else self._run_step(batch)
        if results is None:
            results = self._run_step(batch)
        return results, time.monotonic() - start

    def _run_step(self, batch: _Batch) -> _Results | None:
        """Decode the input of a forward call, or run it. Return the results after the last step."""
        try:
            with suppress(CancelledError), stopping_when(lambda: batch.is_cancelled):
                batch.is_decoded = next(batch.steps)
        except StopIteration as stop:
            results: _Results = stop.value
            token_count = sum(len(values) for values in results.values() if isinstance(values, Tensor))
            self._metrics.tokens.labels("encoded").inc(token_count)
            return results
        except Exception as error:  # such as out of memory, which fails every request in the batch
            return dict.fromkeys(batch.keys, error)
        return None


def _is_stream(item: OpenedMedia) -> bool:
    return item.key.layout.is_video or item.key.layout.is_sound_alone


def _count_patches(item: OpenedMedia) -> int:
    return item.key.layout.patches

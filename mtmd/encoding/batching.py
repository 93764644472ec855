"""Batching by patch count, and prefetching: the next batch is decoded while one is encoded."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial

from mtmd.errors import MediaError, or_raise
from mtmd.media.audio import Audio
from mtmd.media.pages import Page
from mtmd.media.snapshot import snapshot
from mtmd.media.video import Video
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.items import Item
from mtmd.preprocess.patches import Patches
from mtmd.preprocess.preprocessor import Media, Plan, Preprocessor

_MIN_INPUT_PATCHES = 64  # each input counts as at least this, so that tiny or invalid ones also fill a batch


@dataclass(eq=False)
class PatchBatch[T]:
    """Items to encode together. Items are never split, so the last one may exceed `capacity` patches."""

    capacity: int
    items: list[T] = field(default_factory=list)
    patch_count: int = 0

    @property
    def is_full(self) -> bool:
        return self.patch_count >= self.capacity

    def add(self, item: T, patch_count: int) -> None:
        self.items.append(item)
        self.patch_count += patch_count


def batch_by_patches[T](
    items: Iterable[T], count_patches: Callable[[T], int], capacity: int
) -> Iterator[PatchBatch[T]]:
    """Batch `items` in order. Each batch but the last is full, and is yielded before `items` is advanced."""
    batch = PatchBatch[T](capacity)
    for item in items:
        batch.add(item, count_patches(item))
        if batch.is_full:
            yield batch
            batch = PatchBatch(capacity)
    if batch.items:
        yield batch


def prefetch_batches(
    medias: Iterable[Media], preprocessor: Preprocessor, budget: Budget, capacity: int
) -> Iterator[list[Item | MediaError]]:
    """Decode on a worker thread. `medias` is advanced on the caller's, since a cursor may be bound to it."""
    worker = ThreadPoolExecutor(1, thread_name_prefix="mtmd-decode")
    try:
        for batch in _submit_batches(medias, preprocessor, budget, capacity, worker):
            if batch.items:
                yield [future.result() for future in batch.items]
    finally:
        worker.shutdown(wait=False, cancel_futures=True)


def decode_plan(plan: Plan | MediaError) -> Item | MediaError:
    try:
        return or_raise(plan).open().shrunk()
    except MediaError as error:
        return error


def _submit_batches(
    medias: Iterable[Media], preprocessor: Preprocessor, budget: Budget, capacity: int, worker: Executor
) -> Iterator[PatchBatch[Future[Item | MediaError]]]:
    """Submit the inputs to `worker`, and yield their batches, some empty, while the next is decoded.

    `medias` may overwrite an item to produce the next, so each is copied, decoded or encoded before that.
    """
    create_batch = partial(PatchBatch[Future[Item | MediaError]], capacity)
    previous, current = create_batch(), create_batch()
    try:
        for media in medias:
            if isinstance(media, Patches):
                media = replace(media, pixels=media.pixels.clone())
            try:
                plan = preprocessor.plan(media := snapshot(media, preprocessor.options), budget)
                current.add(worker.submit(decode_plan, plan), max(plan.layout.patches, _MIN_INPUT_PATCHES))
            except MediaError as error:
                current.add(worker.submit(decode_plan, error), _MIN_INPUT_PATCHES)
            future = current.items[-1]
            if isinstance(media, Video | Audio):  # a stream is read while it is encoded
                yield from (previous, current)
                previous, current = create_batch(), create_batch()
            elif current.is_full:
                yield previous
                previous, current = current, create_batch()
            if isinstance(media, Page | os.PathLike | str):
                wait([future])
    except Exception:  # `medias` raised, and its earlier items are still encoded
        yield from (previous, current)
        raise
    yield from (previous, current)

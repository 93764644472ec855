"""The models behind the routes, and the threads that keep their work off the event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mtmd.chat.chat import Chat, get_reply_generator, hearing_of
from mtmd.chat.reply import Stream, advance_stream
from mtmd.chat.reply_generator import ReplyGenerator
from mtmd.encoding.batcher import STREAM_DECODER_COUNT, EncoderBatcher
from mtmd.encoding.cache import EmbeddingCache
from mtmd.encoding.encoder import Encoder, get_pipeline
from mtmd.encoding.pipeline import Pipeline
from mtmd.interruption import CancelledError, stopping_when
from mtmd.server.fetching import Fetcher
from mtmd.server.refusals import Refusal
from mtmd.server.settings import Settings
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel
from mtmd.tasks.transcription.transcriber import Transcriber

_LATENCY_BUCKETS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300
_DECODERS = 2  # one slow file holds up no other, and few pictures are in memory at their full size


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("mtmd_requests", "Ended requests", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "mtmd_request_seconds", "Their length", ["route"], buckets=_LATENCY_BUCKETS, registry=own
        )
        self.queued = Gauge("mtmd_requests_queued", "Requests that wait or run", registry=own)
        self.batches = Histogram(
            "mtmd_batch_items", "Media encoded together", buckets=(1, 2, 4, 8, 16, 32), registry=own
        )
        self.cache_hits = Counter("mtmd_cache_hits", "Media that needed no encoding", registry=own)
        self.tokens = Counter("mtmd_tokens", "Tokens: encoded, prompt or completion", ["kind"], registry=own)


class Service:
    """The server's models. One thread runs them all, since each fills the device, while others read."""

    def __init__(
        self,
        name: str,
        chat: Chat | None,
        encoder: Encoder | None,
        settings: Settings,
        space: EmbeddingModel | None = None,
        transcriber: Transcriber | None = None,
    ) -> None:
        self.hearing, self.transcriber = hearing_of(chat) if chat else None, transcriber
        self.name, self.space, self.settings, self.metrics = name, space, settings, Metrics()
        self.names = list(dict.fromkeys([name, *(each.name for each in (space, transcriber) if each)]))
        self.fetcher = Fetcher(settings.hosts, settings.patience_seconds)
        self._compute = ThreadPoolExecutor(1, thread_name_prefix="mtmd-compute")
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="mtmd-read")
        self._decoders = ThreadPoolExecutor(_DECODERS, thread_name_prefix="mtmd-decode")
        self._stream_decoders = ThreadPoolExecutor(STREAM_DECODER_COUNT, thread_name_prefix="mtmd-stream")
        self._checkers = ThreadPoolExecutor(settings.max_queue, thread_name_prefix="mtmd-check")
        self._reply_generator, self.stopping = get_reply_generator(chat) if chat else None, asyncio.Event()
        backend = self._reply_generator.backend if self._reply_generator else None
        self._places = asyncio.Semaphore(backend.slot_count if backend else 0)
        self._replies = 0
        width = encoder.width if encoder else backend.width if backend else 0
        self.tower = self._queue(get_pipeline(encoder) if encoder else None, width)
        self.search_tower = self._queue(space.load(), space.width) if space else self._queue(None, 0)

    def _queue(self, pipeline: Pipeline | None, width: int) -> EncoderBatcher:
        quiet = pipeline and replace(pipeline, progress=False)  # bars would break into the log
        cache = EmbeddingCache(quiet, width, self.settings.cache_bytes)
        return EncoderBatcher(
            cache, self._compute, self._stream_decoders, self.metrics, lambda: self._replies > 0
        )

    @property
    def can_chat(self) -> bool:
        return self._reply_generator is not None

    @property
    def responder(self) -> ReplyGenerator:
        if self._reply_generator is None:
            route = "/v1/embeddings" if self.space else "/v1/image_embeddings"
            route = "/v1/audio/transcriptions" if self.transcriber else route
            raise Refusal(404, "model_not_found", f"this server has no text model; use {route}")
        return self._reply_generator

    async def decode[T](self, work: Callable[[], T]) -> T:
        return await _run_cancellable(self._decoders, work)

    async def decode_stream[T](self, work: Callable[[], T]) -> T:
        """Run work on audio or video, which a small file can make long, apart from text and images."""
        return await _run_cancellable(self._stream_decoders, work)

    async def read[T, *Args](self, work: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.wrap_future(self._reader.submit(work, *args))

    async def check[T](self, work: Callable[[], T]) -> T:
        """Run work that waits on a grammar's process. Every request can have a thread for it."""
        return await _run_cancellable(self._checkers, work)

    async def compute[T](self, work: Callable[[], T]) -> T:
        return await _run_cancellable(self._compute, work)

    async def compute_in_steps[T](self, steps: Generator[object, None, T]) -> T:
        """Other requests get turns between the steps."""

        def step() -> list[T]:
            try:
                next(steps)
            except StopIteration as end:
                return [end.value]
            return []

        while not (result := await self.compute(step)):
            pass
        return result[0]

    async def generate(self, stream: Stream) -> AsyncGenerator[None, None]:
        """Yield after each step. As many replies run as the model has sequences, and the others wait."""
        async with self._places:
            self._replies += 1
            self.metrics.tokens.labels("prompt").inc(stream.reply.prompt_tokens)
            try:
                has_ended = False
                while not has_ended:
                    before = stream.reply.completion_tokens
                    has_ended = await asyncio.wrap_future(self._compute.submit(advance_stream, stream))
                    self.metrics.tokens.labels("completion").inc(stream.reply.completion_tokens - before)
                    yield
            finally:
                self._replies -= 1
                self._compute.submit(stream.close)  # after a step that may still be running


async def _run_cancellable[T](threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    cancel_event = threading.Event()

    def run() -> T | None:
        with suppress(CancelledError), stopping_when(cancel_event.is_set):
            return work()
        return None

    try:
        return cast(T, await asyncio.wrap_future(threads.submit(run)))
    finally:
        cancel_event.set()

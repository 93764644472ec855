"""What every request passes first: the key, the limits, and a watch on whether its client is still there."""

import asyncio
import time
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtmd.server.access import SAFE_HEADERS, check_key, check_site
from mtmd.server.browsing import PAGE_FILES
from mtmd.server.openapi import EVENTS
from mtmd.server.refusals import Refusal, refusal_for
from mtmd.server.replies import format_event
from mtmd.server.service import Service
from mtmd.server.settings import Settings

_CLIENT_LEFT = 499  # as nginx counts it


class AdmissionMiddleware:
    """ASGI middleware in front of every route."""

    def __init__(self, app: ASGIApp, routes: Collection[str], service: Service) -> None:
        self._app, self._routes = app, routes
        self._settings, self._metrics = service.settings, service.metrics
        self._queued, self._stopping = 0, service.stopping
        self._uploads: dict[_Exchange, None] = {}
        service.metrics.queued.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started = _Exchange(receive, send, self._settings), time.perf_counter()
        try:
            await self._admit(scope, exchange)
        except* _ClientLeft:
            pass
        except* Exception as errors:
            if exchange.status is None:
                await refusal_for(errors.exceptions[0]).response()(scope, receive, exchange.send)
            elif isinstance(refusal := errors.exceptions[0], Refusal):
                await exchange.end_with(refusal)
            else:
                raise
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, exchange.status if exchange.ended else _CLIENT_LEFT).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)

    async def _admit(self, scope: Scope, exchange: "_Exchange") -> None:
        headers = Headers(scope=scope)
        check_site(headers, self._settings)
        if scope["path"] not in ("/health", *PAGE_FILES) or scope["method"] == "POST":  # the page asks for it
            check_key(headers, self._settings)
        is_work = scope["method"] == "POST"  # the rest needs no room in the queue
        async with asyncio.TaskGroup() as tasks:  # a watch's error cancels the work
            watches = [tasks.create_task(self._watch_for_the_end())]
            if is_work:
                self._check_room()
                await self._upload(exchange, int(headers.get("content-length", 0)))
                self._check_room()
            watches.append(tasks.create_task(exchange.watch()))
            self._queued += is_work
            try:
                await self._app(scope, exchange.replay, exchange.send)
            finally:
                self._queued -= is_work
            for watch in watches:
                watch.cancel()

    def _check_room(self) -> None:
        if self._queued >= self._settings.max_queue:
            raise Refusal(429, "queue_full", f"{self._queued} requests are waiting already; try again later")

    async def _upload(self, exchange: "_Exchange", stated_size: int) -> None:
        """Read a body. Uploads are bounded in bytes and not in number, so stalled ones keep nobody out."""

        def make_room() -> None:
            limit = self._settings.max_queue * self._settings.max_body_bytes
            while sum(each.size for each in self._uploads) > limit:
                self._uploads.pop(oldest := next(iter(self._uploads)))
                oldest.give_up()

        self._uploads[exchange] = None
        try:
            await exchange.read_body(stated_size, make_room)
        finally:
            self._uploads.pop(exchange, None)

    async def _watch_for_the_end(self) -> None:
        await self._stopping.wait()
        raise Refusal(503, "shutting_down", "the server is stopping; try again later")


class _ClientLeft(Exception):
    pass


class _Exchange:
    """One request's connection."""

    def __init__(self, receive: Receive, send: Send, settings: Settings) -> None:
        self._receive, self._send, self._settings = receive, send, settings
        self._chunks: list[bytes] = []
        self._deadline = asyncio.timeout(settings.patience_seconds)
        self.status: int | None = None
        self.size, self.ended, self._is_events, self._is_replayed = 0, False, False, False

    async def read_body(self, stated_size: int, after_chunk: Callable[[], None]) -> None:
        more, limit = True, self._settings.max_body_bytes
        try:
            async with self._deadline:
                while more and max(self.size, stated_size) <= limit:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise _ClientLeft
                    self._chunks.append(message["body"])
                    self.size, more = self.size + len(message["body"]), message["more_body"]
                    after_chunk()
        except TimeoutError as error:
            raise Refusal(408, "body_timeout", "the body took too long to arrive") from error
        if max(self.size, stated_size) > limit:
            raise Refusal(413, "body_too_large", f"the body is over the limit of {limit:,} bytes")

    def give_up(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    async def end_with(self, refusal: Refusal) -> None:
        """End a stream of events, whose status has been sent, with an error event."""
        if not self.ended and self._is_events:
            await self.send({"type": "http.response.body", "body": format_event(refusal.body()).encode()})

    async def replay(self) -> Message:
        """Give the body once. Whoever then waits for the client to leave is cancelled when it does."""
        if self._is_replayed:
            await asyncio.Future()
        self._is_replayed = True
        body, self._chunks = b"".join(self._chunks), []
        return {"type": "http.request", "body": body}

    async def watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.ended:
            raise _ClientLeft

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._is_events = Headers(raw=message["headers"]).get("content-type", "").startswith(EVENTS)
            message["headers"] = [*message["headers"], *SAFE_HEADERS]
        await self._send(message)
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.ended = not message.get("more_body")

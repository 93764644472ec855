"""What a connection may hold while no request of it runs: a socket, and an answer that is not taken."""

import asyncio
import ctypes
import sys
import time
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from mtmd.server.settings import Settings


class Connection(H11Protocol):
    """A connection with time limits. uvicorn's waits for ever for a request's head, or for a slow reader."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._idle_since = time.monotonic()
        self._unsent_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()
        others = self._others()
        if len(others) >= self._settings.max_connections:
            spare = [other for other in others if not other._is_being_answered] or [self]
            min(spare, key=lambda other: other._idle_since).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Make room for this answer by dropping those that have waited longest."""
        super().pause_writing()
        self._unsent_since = self._unsent_since or time.monotonic()
        waiting = sorted(
            (other for other in self._others() if other._unsent), key=lambda c: c._unsent_since or 0
        )
        excess = self._unsent + sum(other._unsent for other in waiting) - self._settings.max_unsent_bytes
        for other in waiting:
            if excess > 0:
                excess -= other._unsent
                other.transport.abort()
                self.loop.call_soon(_return_free_memory)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent_since = None

    @property
    def _unsent(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _is_being_answered(self) -> bool:
        return self._has_request and not self.cycle.more_body

    def _others(self) -> list["Connection"]:
        everyone = cast(set[Connection], self.connections)
        return [
            other
            for other in everyone
            if other is not self and (other._unsent or not other.transport.is_closing())
        ]

    def _check(self) -> None:
        now, patience = time.monotonic(), self._settings.patience_seconds
        self._unsent_since = (self._unsent_since or now) if self._unsent else None
        since = self._unsent_since or (now if self._has_request else self._idle_since)
        self._timer = self.loop.call_later(min(1, patience / 4), self._check)
        if now - since > patience:
            self.transport.abort()


def _return_free_memory() -> None:
    """Trim the heap: glibc would keep what dropped answers leave, in pieces too small for the next."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

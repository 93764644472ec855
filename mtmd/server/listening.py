"""The socket, and uvicorn on it."""

import asyncio
import logging
import socket
from functools import partial
from typing import Any, cast

import uvicorn

from mtmd.errors import Error, brief
from mtmd.server.app import make_app
from mtmd.server.connections import Connection
from mtmd.server.library import SearchService
from mtmd.server.service import Service

_LAST_WORDS_SECONDS = 0.3


def bind(host: str, port: int) -> socket.socket:
    """Take the port at once, so that a busy one is found before the models load."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {brief(error)}; see --host and --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(service: Service, library: SearchService | None = None, *, quiet: bool) -> uvicorn.Server:
    protocol: Any = partial(Connection, service.settings)
    config = uvicorn.Config(
        make_app(service, library),
        http=protocol,
        lifespan="off",
        ws="none",
        log_level="warning" if quiet else "info",
    )
    logging.getLogger("uvicorn.access").addFilter(_without_query)
    return _Server(config, service)


def _without_query(record: logging.LogRecord) -> bool:
    """Keep a URL's query out of the log, since it may hold a signature."""
    record.args = tuple(
        each.partition("?")[0] if isinstance(each, str) else each for each in record.args or ()
    )
    return True


class _Server(uvicorn.Server):
    """Ends late requests with a 503 when it stops. uvicorn would give each a traceback and a 500."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=self._service.settings.grace_seconds)  # or a second Ctrl-C
        self._service.stopping.set()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            cast(Connection, connection).transport.abort()
        await closing

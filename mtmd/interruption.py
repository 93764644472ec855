"""Stopping long work from another thread, at the points where it asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_unwanted: ContextVar[Callable[[], bool]] = ContextVar("is_unwanted", default=lambda: False)


class CancelledError(BaseException):
    """Like KeyboardInterrupt, it passes the handlers that explain a decoder's errors."""


@contextmanager
def stopping_when(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    token = _is_unwanted.set(is_unwanted)
    try:
        raise_if_cancelled()
        yield
    finally:
        _is_unwanted.reset(token)


def raise_if_cancelled() -> None:
    """Long loops call this: after a block of the tower, and after a decoded frame."""
    if _is_unwanted.get()():
        raise CancelledError

"""Warnings about input that was dropped or downscaled, collected so that a reply can report them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mtmd.errors import Hint, Terms, advised


class InputWarning(NamedTuple):
    name: str
    message: str
    hints: tuple[Hint, ...] = ()

    def worded(self, terms: Terms | None = None) -> str:
        text = f"{self.name}: {self.message}" if self.name else self.message
        return advised(text, *self.hints, terms=terms)


_collected: ContextVar[list[InputWarning] | None] = ContextVar("collected", default=None)


@contextmanager
def collect_input_warnings() -> Iterator[list[InputWarning]]:
    """Yield the list that collects the input warnings of the current context."""
    token = _collected.set(collected := list[InputWarning]())
    try:
        yield collected
    finally:
        _collected.reset(token)


def record_input_warning(name: str, message: str, *hints: Hint) -> None:
    """Record a warning without emitting it, for a reduction that the caller's own limit caused."""
    if (collected := _collected.get()) is not None:
        collected.append(InputWarning(name, message, hints))


def warn_about_input(name: str, message: str, *hints: Hint) -> None:
    record_input_warning(name, message, *hints)
    warnings.warn(InputWarning(name, message, hints).worded(), stacklevel=3)

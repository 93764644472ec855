"""Saying each option once: a dataclass lists them, and a public function takes its signature from it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate

import torch


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where and how a model runs. A tower and its text model share them."""

    device: str | int | torch.device | None = None
    precision: str = "auto"
    threads: int | None = None
    progress: bool | None = None


def takes[**Fields, Options, Result](
    kind: Callable[Fields, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Fields, Result]]:
    """Callers pass the dataclass's fields, and the function gets them as one value, its last argument."""

    def decorate(function: Callable[..., Result]) -> Any:
        own = inspect.signature(function)
        before = list(own.parameters.values())[:-1]
        shown = own.replace(parameters=[*before, *inspect.signature(kind).parameters.values()])

        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Result:
            shown.bind(*args, **keywords)  # so that a TypeError names no internal class
            return function(*args[: len(before)], kind(*args[len(before) :], **keywords))

        vars(call)["__signature__"] = shown
        return call

    return decorate


def method_takes[**Fields, Options, Owner, Result](
    kind: Callable[Fields, Options],
) -> Callable[[Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, Fields], Result]]:
    """`takes`, typed for a method."""
    return takes(kind)  # type: ignore[arg-type, return-value]

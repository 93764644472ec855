"""The errors that input can cause, and their remedies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import tee
from typing import Any, NamedTuple, Self

from mtmd.urls import without_secrets

Terms = Mapping[str, str]
"""How Python, the commands or the server spell each option that they offer."""

PYTHON_TERMS: Terms = {
    "audio": "mtmd.Audio",
    "batch_sizes": "batch_size= and ubatch_size=",
    "chat_template": "chat_template=",
    "context": "context=",
    "image_max_tokens": "image_max_tokens=",
    "install": "pip install",
    "lora": "lora=",
    "max_image_pixels": "max_image_pixels=",
    "max_tokens": "max_tokens= (in a chat, image_max_tokens=)",
    "mmproj": "mmproj=",
    "model": "model=",
    "pages": "mtmd.pages",
    "revision": "revision=",
    "speech_model": "speech_model=",
    "text_backend": "text_backend=",
    "threads": "threads=",
    "video": "mtmd.Video",
}
_current_terms = [PYTHON_TERMS]  # the last one holds, in every thread


class Hint(NamedTuple):
    """A way out, such as `Hint("{} would fit", "image_max_tokens", 64)`. The option takes the `{}`."""

    words: str
    option: str | None = None
    value: object = None

    def worded(self, terms: Terms) -> str:
        """Return the advice, or nothing for a reader who lacks the option."""
        if self.option is None:
            return self.words
        if (name := terms.get(self.option)) is None:
            return ""
        if self.value is not None:
            name += repr(self.value) if name.endswith("=") else f" {self.value}"
        return self.words.replace("{}", name)


def advised(message: str, *remedies: Hint, terms: Terms | None = None) -> str:
    """Return a message followed by its remedies. Warnings and hints are made with this."""
    advice = ", or ".join(filter(None, (remedy.worded(terms or _current_terms[-1]) for remedy in remedies)))
    return f"{message}; {advice}" if advice else message


@contextmanager
def speaking(terms: Terms) -> Iterator[None]:
    """Word all remedies in these terms, in place of Python's."""
    _current_terms.append(terms)
    try:
        yield
    finally:
        _current_terms.pop()


class Error(Exception):
    """Bad input. The message names the input, the cause and, where there is one, the way out."""

    def __init__(self, reason: str = "", *remedies: Hint) -> None:
        super().__init__(reason)
        self.reason, self.remedies = reason, remedies

    def __str__(self) -> str:
        return self.worded()

    def worded(self, terms: Terms | None = None) -> str:
        return without_secrets(advised(str(self.reason), *self.remedies, terms=terms))

    def about(self, name: object) -> Self:
        """Return the same error with an input's name in front."""
        return type(self)(f"{name}: {self.reason}", *self.remedies)


class MediaError(Error):
    """A picture or a stored embedding cannot be read, or cannot fit its token budget."""


class CheckpointError(Error):
    """A model cannot be found, read or run with the given options."""


class PromptError(Error):
    """A prompt or a generation option is wrong."""


def brief(error: BaseException) -> str:
    """Return another library's error as a phrase that fits in one line of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def or_raise[T](result: T | Exception) -> T:
    """Unwrap a result whose error was put in its place."""
    if isinstance(result, Exception):
        raise result
    return result


def caught[T](work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T | Error]:
    """Like `map`, with a bad item's error in its place."""
    for item in items:
        try:
            yield work(item)
        except Error as error:
            yield error


def except_for[T](
    kind: Any, work: Callable[[Iterable[Any]], Iterator[T]], items: Iterable[Any]
) -> Iterator[T]:
    """Put items through lazy `work`, which may read ahead. Those of `kind` pass it by, in their place."""
    items, ahead = tee(items)
    results = work(item for item in ahead if not isinstance(item, kind))
    for item in items:
        yield item if isinstance(item, kind) else next(results)

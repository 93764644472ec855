"""The OCR API."""

import os
import re
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeGuard, cast

import numpy as np
from torch import Tensor

from mtmd.chat.chat import Chat, get_reply_generator
from mtmd.chat.loading import ChatLoader, chat_of
from mtmd.chat.reply import advance_stream, run_in_order
from mtmd.errors import CheckpointError, Hint, MediaError, PromptError, or_raise
from mtmd.files import StrPath
from mtmd.media.pages import Page, pages, whereabouts
from mtmd.media.reader import Picture
from mtmd.media.source import Source, name_of
from mtmd.models.families import VLM_FAMILIES
from mtmd.models.families.family import DEFAULT_OCR_CONFIG
from mtmd.options import takes
from mtmd.tasks.markdown import elements
from mtmd.tasks.ocr.prepared_page import PreparedPage, add_border, prepare_page

DEFAULT_OCR_MODEL = "ibm-granite/granite-docling-258M"
_MAX_NEW_TOKENS = 8192
_CHECK_INTERVAL_STEPS = 32
_MIN_COVERAGE = 1 / 3  # of the letters in a digital page's text layer
_FULL_COVERAGE = 0.9
_BOX = re.compile(r"<loc_\d+>")
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_TEX = re.compile(r"\\[a-zA-Z]+")
_MIN_LOOP_CHARACTERS = 800  # forms and filler text stay below this length or this count
_MIN_LOOP_REPEATS = 6
_LETTER_TOLERANCE = 8

OcrFinishReason = Literal["stop", "loop", "length", "invented", "incomplete", "error"]
_RawReply = tuple[str, OcrFinishReason]
_FAILURE_MESSAGES = {
    "loop": "the model kept repeating itself",
    "length": "the model's reply did not end",
    "invented": "the model wrote more than the page can hold",
    "incomplete": "the model left out most of it",
}


class _Attempt(NamedTuple):
    """One try at a page. A border shifts every patch; a repetition penalty would harm repetitive pages."""

    border: float
    temperature: float
    repetition_threshold: int
    """The factor on both thresholds of `is_looping`."""


_ATTEMPTS = _Attempt(0, 0, 1), _Attempt(0.03, 0, 2), _Attempt(0.06, 0.3, 4)


@dataclass(frozen=True)
class OcrPage:
    """The OCR result for one page."""

    name: str
    markdown: str
    """Empty for a blank page, and a failure note for a page that failed."""
    raw: str
    """The model's unprocessed output."""
    finish_reason: OcrFinishReason
    """Anything but "stop" is a failure."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class OcrLoader(ChatLoader):
    """The arguments of `load_ocr`."""

    _: KW_ONLY
    cache_bytes: int = 0  # no page is read twice
    upright: bool = True
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None

    @property
    def source(self) -> StrPath:
        return DEFAULT_OCR_MODEL if self.model is None else self.model


@takes(OcrLoader)
def load_ocr(options: OcrLoader) -> "Ocr":
    """Load a model that turns pages into Markdown. The options not listed here are those of `load_chat`.

    Args:
        model: Any model that `load_chat` takes. None is Granite-Docling.
        upright: Whether to detect each page's orientation and rotate it upright.
        image_min_tokens: The minimum number of image tokens per page.
        image_max_tokens: The maximum number of image tokens per page.
    """
    return Ocr(chat_of(options), options)


class Ocr:
    """Reads documents. Create one with `mtmd.load_ocr`."""

    def __init__(self, chat: Chat, options: OcrLoader) -> None:
        if chat.encoder is None:
            hint = Hint("give one as {}", "mmproj")
            raise CheckpointError(f"{options.source} has no vision tower, which OCR requires", hint)
        self._chat, self._options, self._model = chat, options, get_reply_generator(chat).backend
        config, tokenizer = chat.encoder.config, self._model.tokenizer
        family = VLM_FAMILIES[config.family]
        ocr_config = family.ocr(config, lambda text: len(tokenizer.tokenize(text, special=True)) == 1)
        self._config = ocr_config or DEFAULT_OCR_CONFIG

    def read(
        self, source: Picture | Iterable[Picture], *, select: int | str | Iterable[int] | None = None
    ) -> Iterator[OcrPage]:
        """Read a document, an image, or any iterable of pages and images, lazily and in order.

        A page that fails is marked and emits a warning, and the others are still read.

        Args:
            select: A document's pages, as for `mtmd.pages`.
        """
        if _is_file_source(source):
            return self._read_pages(_open_pages(source, select))
        if select is not None:
            raise MediaError("select chooses a document's pages, so it needs a path, bytes or a file")
        is_single = isinstance(source, np.ndarray | Tensor) or not isinstance(source, Iterable)
        return self._read_pages(_expand_documents([source] if is_single else cast(Iterable[Picture], source)))

    def _read_pages(self, images: Iterable[Any]) -> Iterator[OcrPage]:
        prepared_pages = ((name_of(image), self._prepare_page(image)) for image in images)
        # Draft tokens from a text layer fill a decoding step, so batching such pages gains nothing.
        for has_draft, group in groupby(prepared_pages, lambda pair: self._has_draft(pair[1])):
            generators = (self._read_page(name, prepared) for name, prepared in group)
            for page in map(or_raise, run_in_order(generators, 1 if has_draft else self._model.slot_count)):
                for warning in page.warnings:
                    warnings.warn(f"{page.name}: {warning}", stacklevel=2)
                yield page

    def _prepare_page(self, image: Picture) -> PreparedPage | MediaError:
        try:
            options = self._options
            return prepare_page(
                image, options.get_read_options(), self._config.longest_edge, upright=options.upright
            )
        except MediaError as error:
            return error

    def _has_draft(self, prepared: PreparedPage | MediaError) -> bool:
        has_text_layer = isinstance(prepared, PreparedPage) and bool(prepared.text_layer.strip())
        return self._model.is_batch_invariant and has_text_layer

    def _read_page(self, name: str, prepared: PreparedPage | MediaError) -> Generator[None, None, OcrPage]:
        """Read one page, yielding after each step of the model."""
        if isinstance(prepared, MediaError):
            return _mark_failed(OcrPage(name, "", "", "error", ()), str(prepared).removeprefix(f"{name}: "))
        page = OcrPage(name, "", "", "stop", tuple(w.removeprefix(f"{name}: ") for w in prepared.warnings))
        if prepared.is_blank:
            return page
        best, best_coverage = page, 0.0
        for attempt in _ATTEMPTS:
            try:
                raw, finish_reason = yield from self._run_attempt(prepared, attempt)
            except PromptError as error:
                raise error.about(name) from error
            markdown = self._config.to_markdown(raw) if finish_reason == "stop" else ""
            if (coverage := estimate_coverage(markdown, prepared.min_letters)) > best_coverage:
                best, best_coverage = replace(page, markdown=markdown, raw=raw), coverage
            if best_coverage >= _FULL_COVERAGE:
                return best
        if best_coverage >= _MIN_COVERAGE:
            omitted = 1 - best_coverage
            warning = f"the model left out about {omitted:.0%} of the letters that the file has there"
            marked = f"{best.markdown}\n\n{elements.format_comment(warning)}"
            return replace(best, markdown=marked, warnings=(*best.warnings, warning))
        finish_reason = "incomplete" if finish_reason == "stop" else finish_reason
        page = replace(page, raw=raw, finish_reason=finish_reason)
        return _mark_failed(page, _FAILURE_MESSAGES[finish_reason], prepared.text_layer)

    def _run_attempt(self, prepared: PreparedPage, attempt: _Attempt) -> Generator[None, None, _RawReply]:
        with self._chat.stream(
            self._config.prompt,
            add_border(prepared.image, attempt.border, self._config.max_side_ratio),
            prediction=" ".join(prepared.text_layer.split()),
            max_new_tokens=_MAX_NEW_TOKENS,
            temperature=attempt.temperature,
            seed=0,
            thinking=False,
            image_min_tokens=self._options.image_min_tokens,
            image_max_tokens=self._options.image_max_tokens,
        ) as stream:
            while True:
                for _ in range(_CHECK_INTERVAL_STEPS):
                    if is_finished := advance_stream(stream):
                        break
                    yield
                reply = stream.reply
                if is_hallucinated(reply.text, prepared.max_letters):
                    return reply.text, "invented"
                if is_finished:
                    return reply.text, "stop" if reply.finish_reason == "stop" else "length"
                if is_looping(reply.text, attempt.repetition_threshold):
                    return reply.text, "loop"


def _is_file_source(source: object) -> TypeGuard[Source]:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def _open_pages(source: Source, select: int | str | Iterable[int] | None = None) -> list[Page]:
    return [
        page if whereabouts(page)[1] in ("pdf", "tiff") else replace(page, name=name_of(source))
        for page in pages(source, select=select)
    ]


def _expand_documents(items: Iterable[Any]) -> Iterator[Picture]:
    for item in items:
        try:
            yield from _open_pages(item) if _is_file_source(item) else [item]
        except MediaError:
            yield item  # it is marked as failed when it is read


def _mark_failed(page: OcrPage, cause: str, text_layer: str = "") -> OcrPage:
    """Replace the Markdown with a note. The model's output is omitted, since any part may be invented."""
    note = f"> **This page could not be read:** {elements.escape_inline(cause)}."
    if text_layer.strip():
        note += f" The file's own text follows.\n\n{elements.format_plain_text(text_layer)}"
    return replace(page, markdown=note, warnings=(*page.warnings, f"not read: {cause}"))


def is_looping(reply: str, repetition_threshold: int) -> bool:
    """Return whether `reply` ends in a loop. Box coordinates are ignored, and a tag counts as its tokens."""
    text = _TAG.sub("\0", _BOX.sub("\0" * 5, reply))
    window = _MIN_LOOP_CHARACTERS * repetition_threshold
    if len(text) <= window or (previous := text.rfind(text[-window:], 0, -1)) < 0:
        return False
    period = len(text) - window - previous
    return text.endswith(text[-period:] * (_MIN_LOOP_REPEATS * repetition_threshold))


def is_hallucinated(reply: str, max_letters: int) -> bool:
    return sum(map(str.isalnum, _TEX.sub("x", _TAG.sub("", reply)))) > max_letters + _LETTER_TOLERANCE


def estimate_coverage(markdown: str, min_letters: int) -> float:
    """Return the fraction of `min_letters` in `markdown`, or 1 if it has a figure, which may hold text."""
    letters = sum(map(str.isalnum, re.sub(r"```\w*", "", markdown)))
    return 1.0 if elements.IMAGE_PLACEHOLDER in markdown else min(1.0, letters / max(1, min_letters))

"""A reply, whole or as it comes."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Literal, NamedTuple, Self

from mtmd.errors import Error, PromptError
from mtmd.generation.backends.interface import get_token_bytes
from mtmd.generation.detokenizer import IncrementalDetokenizer
from mtmd.generation.sequence import Sequence

FinishReason = Literal["stop", "length", "cancelled"]
_EXHAUSTED = -1
_MAX_BUFFERED_RESULTS = 64  # finished replies, behind one that is not


class Logprob(NamedTuple):
    """A token's log probability under the model itself, before any penalty, constraint or temperature."""

    token: bytes
    """It may hold part of a character."""
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The most likely tokens at its position."""


@dataclass(frozen=True)
class Reply:
    """An answer, with its counts."""

    text: str
    reasoning: str
    """What the model wrote between <think> and </think>, or its own marks. It is not part of `text`."""
    prompt_tokens: int
    completion_tokens: int
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = field(default=(), kw_only=True, repr=False)
    """One for each token, if they were asked for."""
    warnings: tuple[str, ...] = field(default=(), kw_only=True)
    """What was dropped or shrunk on the way to the model."""

    def __str__(self) -> str:
        return self.text


class Stream:
    """An iterator over the pieces of an answer. `Chat.stream` makes one."""

    def __init__(
        self,
        sequence: Sequence,
        tokens: Generator[int | None, None, None],
        detokenizer: IncrementalDetokenizer,
        warnings: tuple[str, ...],
    ) -> None:
        self._sequence, self._tokens, self._detokenizer, self._warnings = (
            sequence,
            tokens,
            detokenizer,
            warnings,
        )
        self._completion_tokens, self._logprobs = 0, list[Logprob]()
        self._finish_reason: FinishReason | None = None
        has_logprobs = sequence.params.logprobs is not None
        self._byte_tokenizer = detokenizer.tokenizer.grammar_tokenizer if has_logprobs else None

    @property
    def reply(self) -> Reply:
        """The reply so far. Until the stream has run to its end, the finish reason is "cancelled"."""
        return Reply(
            self._detokenizer.answer,
            self._detokenizer.reasoning,
            self._sequence.prompt_length,
            self._completion_tokens,
            self._finish_reason or "cancelled",
            logprobs=tuple(self._logprobs),
            warnings=self._warnings,
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not self._finish_reason:
            if piece := self._step():
                return piece
        raise StopIteration

    def close(self) -> None:
        """Stop generating."""
        self._end(self._finish_reason or "cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self) -> str:
        """Take a token, or run one step of the model. Return the answer's new text, which may be empty."""
        try:
            token_id = next(self._tokens, _EXHAUSTED)
        except BaseException:
            self.close()
            raise
        if token_id is None:
            return ""
        if token_id == _EXHAUSTED or self._sequence.is_eos(token_id):
            self._end("length" if token_id == _EXHAUSTED else "stop")
            return self._detokenizer.finish()
        if tokenizer := self._byte_tokenizer:
            pairs = zip(*self._sequence.logprobs[self._completion_tokens], strict=True)
            sampled, *top = (Logprob(get_token_bytes(tokenizer, each), value) for each, value in pairs)
            self._logprobs.append(sampled._replace(top=tuple(top)))
        self._completion_tokens += 1
        piece = self._detokenizer.add(token_id)
        if self._detokenizer.stopped:
            self._end("length" if self._sequence.constraint else "stop")  # its JSON is truncated
        return piece

    def _end(self, reason: FinishReason) -> None:
        self._finish_reason = reason
        self._tokens.close()


def advance_stream(stream: Stream) -> bool:
    """Run one step, for a caller with other work between steps. Return whether the reply has ended."""
    stream._step()
    return stream._finish_reason is not None


def get_cached_tokens(stream: Stream) -> int:
    """Return how many prompt tokens were served from the KV cache."""
    return stream._sequence.cached_token_count or 0


def iter_steps(stream: Stream) -> Generator[None, None, Reply]:
    with stream:
        while not advance_stream(stream):
            yield
    return stream.reply


def run_in_order[T](
    tasks: Iterable[Generator[None, None, T] | Error], concurrency: int
) -> Iterator[T | Error]:
    """Advance `concurrency` tasks at a time, start the next when one ends, and yield the results in order."""
    upcoming, results = enumerate(tasks), dict[int, T | Error]()
    running: dict[int, Generator[None, None, T]] = {}
    try:
        for next_index in count():
            while next_index not in results:
                capacity = concurrency - len(running) if len(results) < _MAX_BUFFERED_RESULTS else 0
                for index, started in islice(upcoming, capacity):
                    if isinstance(started, Error):
                        results[index] = started
                    else:
                        running[index] = started
                if not running and not results:
                    return
                for index, task in list(running.items()):
                    try:
                        next(task)
                        continue
                    except StopIteration as end:
                        results[index] = end.value
                    except PromptError as error:  # a model's error would be every item's, and is raised
                        results[index] = error
                    del running[index]
            yield results.pop(next_index)
    finally:
        for task in running.values():
            task.close()

"""llguidance's matchers, in a process of their own that has limits of time and memory.

Some short grammars overflow llguidance's stack, and others never finish one token's mask, long after they
have compiled. No limit on their size rules that out, and only a process can be stopped.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from mtmd.errors import PromptError, or_raise

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from mtmd.generation.backends.interface import Tokenizer


_MAX_CPU_SECONDS = 2  # to compile a grammar, or to compute one mask
_MAX_MEMORY_BYTES = 2 * 10**9
_Request = tuple[int, str, list[int]]
"""A matcher's key, its grammar and all its tokens so far."""


class MatcherState(NamedTuple):
    """A grammar's state after some tokens."""

    accepted_count: int
    can_end: bool
    allowed: bytes
    """A byte for each token of the vocabulary, which is 0 if that token cannot come next."""


class _Worker:
    """The worker process. Each request is self-contained, so a new process can replace a killed one."""

    def __init__(self, tokenizer: "LLTokenizer | None") -> None:
        self.live_keys: set[int] = set()
        """The keys of the matchers that are still referenced."""
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call a module-level function in the worker."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:  # as it seems after a fork too
                self._start()
            try:
                response: T | PromptError = self._exchange((function, arguments))
            except (EOFError, OSError, pickle.UnpicklingError):
                response = PromptError(
                    f"it is too complex for {_MAX_CPU_SECONDS} s and {_MAX_MEMORY_BYTES // 10**9} GB"
                )
        return or_raise(response)

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._stop = weakref.finalize(self, _stop, self._process)
        self._exchange(self._tokenizer and _serialize_tokenizer(self._tokenizer))

    def _exchange(self, request: object) -> Any:
        process: Any = self._process
        try:
            _send(request, process.stdin)
            # The worker asks back how the model would split a text that the grammar forces.
            while isinstance(response := pickle.load(process.stdout), bytes):
                _send(self._tokenizer.tokenize_bytes(response) if self._tokenizer else [], process.stdin)
        except BaseException:
            self._stop()
            raise
        return response


CHECKER = _Worker(None)
"""For validation, which needs no model. It is separate from the models' workers, and delays no reply."""
_WORKERS: "weakref.WeakKeyDictionary[Tokenizer, _Worker]" = weakref.WeakKeyDictionary()
_KEYS = count()


def check(lark: str) -> None:
    """Raise the reason why a grammar cannot be used, if there is one."""
    or_raise(*CHECKER.run(_compute_states, [(next(_KEYS), lark, [])], set()))


class Matcher:
    """A handle to one sequence's matcher in the worker process."""

    def __init__(self, lark: str, tokenizer: "Tokenizer") -> None:
        self.lark, self.key = lark, next(_KEYS)
        self.worker = _WORKERS.setdefault(tokenizer, _Worker(tokenizer.grammar_tokenizer))
        self.worker.live_keys.add(self.key)
        weakref.finalize(self, self.worker.live_keys.discard, self.key)

    def advance(self, token_ids: list[int]) -> MatcherState:
        return or_raise(*advance_matchers([(self, token_ids)]))


def advance_matchers(batch: list[tuple[Matcher, list[int]]]) -> list[MatcherState | PromptError]:
    """Return each matcher's state after its tokens, which start with those that it has accepted before."""
    if not batch:
        return []
    worker = batch[0][0].worker
    requests = [(matcher.key, matcher.lark, token_ids) for matcher, token_ids in batch]
    try:
        states = worker.run(_compute_states, requests, worker.live_keys.copy())
    except PromptError as error:  # one grammar has passed a limit, and only its own sequence may fail
        if len(batch) > 1:
            return [state for item in batch for state in advance_matchers([item])]
        states = [error]
    return [s.about("the schema cannot be followed") if isinstance(s, PromptError) else s for s in states]


def _serialize_tokenizer(tokenizer: "LLTokenizer") -> tuple[list[bytes], list[int], list[int]]:
    """Return every token's bytes, the special tokens, and those that end a reply."""
    token_ids = range(tokenizer.vocab_size)
    special = list(filter(tokenizer.is_special_token, token_ids))
    return [tokenizer.decode_bytes([token_id]) for token_id in token_ids], special, tokenizer.eos_tokens


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


# The rest runs in the worker.
_tokenizer: "LLTokenizer"
_matchers: dict[int, tuple["LLMatcher", int]] = {}


def _serve() -> None:
    """The main loop. It ends when its parent closes the pipe."""
    from llguidance import LLTokenizer, TokenizerWrapper

    global _tokenizer

    def exchange(message: object) -> Any:
        _send(message, sys.stdout.buffer)
        return pickle.load(sys.stdin.buffer)

    class Tokens(SimpleNamespace):
        __call__ = staticmethod(exchange)

    _tokenizer = LLTokenizer("byte")
    if table := pickle.load(sys.stdin.buffer):
        tokens = Tokens(tokens=table[0], special_token_ids=table[1], eos_token_id=0, bos_token_id=None)
        _tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=table[2])
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # it has a lower limit already
            resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    response = None
    while True:
        function, arguments = exchange(response)
        _exit_after(_MAX_CPU_SECONDS)
        try:
            response = function(*arguments)
        except PromptError as error:
            response = error
        _exit_after(0)


def _compute_states(requests: list[_Request], live_keys: set[int]) -> list[MatcherState | PromptError]:
    for key in _matchers.keys() - live_keys:
        del _matchers[key]
    return [_compute_state(*request) for request in requests]


def _compute_state(key: int, lark: str, token_ids: list[int]) -> MatcherState | PromptError:
    from llguidance import LLMatcher

    _exit_after(_MAX_CPU_SECONDS)
    matcher, accepted_count = _matchers.get(key) or (LLMatcher(_tokenizer, lark, log_level=0), 0)
    accepted_count += matcher.try_consume_tokens(token_ids[accepted_count:])
    _matchers[key], allowed = (matcher, accepted_count), matcher.compute_logit_bias()
    if matcher.is_error():
        first, *rest = matcher.get_error().strip().splitlines()
        # A regular expression's error follows some lines later, after the expression itself.
        causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        return PromptError(" ".join([first.rpartition("compile JSON schema: ")[2][:300], *causes[:1]]))
    return MatcherState(accepted_count, matcher.is_accepting(), allowed)


def _exit_after(seconds: float) -> None:
    """0 cancels the timer. Both mechanisms work while llguidance holds the GIL."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()

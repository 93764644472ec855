"""Decodes one window: greedily under the timestamp rules, and by sampling if the result is poor."""

import re
import zlib
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from mtmd.generation.backends.whisper import WhisperBackend
from mtmd.generation.engine import GenerationEngine
from mtmd.generation.sequence import SamplingParams, Sequence
from mtmd.tasks.transcription.tokenizer import WhisperTokenizer

# These are the thresholds that Whisper's authors chose.
FALLBACK_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1
MAX_COMPRESSION_RATIO = 2.4
MIN_AVERAGE_LOGPROB = -1.0
MAX_NO_SPEECH_PROBABILITY = 0.6
MAX_INITIAL_TIMESTAMP = 50
MAX_NEW_TOKENS = 320


@dataclass
class _TimestampState:
    """One sequence's state under the timestamp rules."""

    first_timestamp: int
    timestamps: list[int] = field(default_factory=list)
    total_logprob: float = 0.0

    def accept_token(self, token_id: int, logits: Tensor) -> bool:
        self.total_logprob += float(logits.log_softmax(0)[token_id])
        if token_id >= self.first_timestamp:
            self.timestamps.append(token_id)
        return True


class _Attempt(NamedTuple):
    """Tuple order ranks the attempts."""

    has_no_loop: bool
    average_logprob: float
    token_ids: list[int]
    words: list[str]
    has_ended: bool


class WindowDecoder:
    """Its generators yield between the engine's steps, so that several windows share each batch."""

    def __init__(self, backend: WhisperBackend, tokenizer: WhisperTokenizer) -> None:
        self._tokenizer, self._context = tokenizer, backend.context
        self._engine = GenerationEngine(backend, [self._apply_timestamp_rules])
        control_ids = range(tokenizer.eos_id + 1, tokenizer.first_timestamp)
        self._suppressed_ids = torch.tensor([*tokenizer.suppressed_ids, *control_ids])

    def decode_window(
        self, encoder_output: Tensor, language: str | None, prompt: str
    ) -> Generator[None, None, tuple[list[int], str]]:
        """Return the token IDs, of which there are none if nobody speaks, and the language."""
        tokenizer = self._tokenizer
        probe = Sequence(tokens=[tokenizer.start_id], encoder_output=encoder_output, is_pooling=True)
        probabilities = cast(Tensor, (yield from self._engine.run_request(probe)).pooled_output).softmax(0)
        language_ids = tokenizer.language_ids
        language = language or max(language_ids, key=lambda code: float(probabilities[language_ids[code]]))
        prompt_ids = tokenizer.build_prompt(language, prompt)
        best = greedy = yield from self._run_attempt(encoder_output, prompt_ids, 0)
        is_silent = probabilities[tokenizer.no_speech_id] > MAX_NO_SPEECH_PROBABILITY
        if greedy.average_logprob < MIN_AVERAGE_LOGPROB and is_silent:
            return [], language
        for temperature in FALLBACK_TEMPERATURES:
            if best.has_no_loop and best.average_logprob >= MIN_AVERAGE_LOGPROB:
                break
            best = max(best, (yield from self._run_attempt(encoder_output, prompt_ids, temperature)))
        return (greedy if _is_real_repetition(greedy, best) else best).token_ids, language

    def _run_attempt(
        self, encoder_output: Tensor, prompt_ids: list[int], temperature: float
    ) -> Generator[None, None, _Attempt]:
        eos_id, state = self._tokenizer.eos_id, _TimestampState(self._tokenizer.first_timestamp)
        sequence = Sequence(
            tokens=list(prompt_ids),
            params=SamplingParams(temperature=temperature, seed=0),
            max_new_tokens=min(MAX_NEW_TOKENS, self._context - len(prompt_ids)),
            is_eos=eos_id.__eq__,
            encoder_output=encoder_output,
            constraint=state,
        )
        yield from self._engine.run_request(sequence)
        token_ids = [token_id for token_id in sequence.generated_ids if token_id != eos_id]
        text = self._tokenizer.decode_text(token_ids)
        has_no_loop = len(text.encode()) <= MAX_COMPRESSION_RATIO * len(zlib.compress(text.encode()))
        words, has_ended = re.findall(r"\w+", text.lower()), sequence.tokens[-1] == eos_id
        return _Attempt(has_no_loop, state.total_logprob / (len(token_ids) + 1), token_ids, words, has_ended)

    def _apply_timestamp_rules(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """The logits processor. Text stands between two timestamps, and timestamps never decrease."""
        first = self._tokenizer.first_timestamp
        logits.index_fill_(1, self._suppressed_ids.to(logits.device), -torch.inf)
        for row, sequence in zip(logits, sequences, strict=True):
            timestamps = cast(_TimestampState, sequence.constraint).timestamps
            if not timestamps:
                row[:first] = row[first + MAX_INITIAL_TIMESTAMP + 1 :] = -torch.inf
            elif sequence.tokens[-1] != timestamps[-1]:
                row[first : timestamps[-1] + 1] = -torch.inf
            elif len(timestamps) % 2:  # it has opened a segment
                row[first:] = -torch.inf
            else:
                row[: self._tokenizer.eos_id] = row[first : timestamps[-1]] = -torch.inf
        prefers_timestamp = logits[:, first:].logsumexp(1) > logits[:, :first].amax(1)
        logits[prefers_timestamp, :first] = -torch.inf


def _is_real_repetition(greedy: _Attempt, best: _Attempt) -> bool:
    """If the speaker really repeats words, sampling gives either nonsense or the same repeated words."""
    repeats_words = set(best.words) <= set(greedy.words) and len(best.words) >= 2 * len(set(best.words))
    is_confident = greedy.has_ended and greedy.average_logprob >= MIN_AVERAGE_LOGPROB
    return is_confident and (repeats_words or best.average_logprob < MIN_AVERAGE_LOGPROB)

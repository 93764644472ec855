"""Draft tokens for speculative decoding, by n-gram lookup and with no draft model."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from mtmd.generation.tokens import Token

_SEPARATOR = -1  # stands for each media token, and follows the prediction
_MAX_MATCH_LENGTH = 16
_CANDIDATE_COUNT = 4


class NgramProposer:
    """Looks up a sequence's last tokens in its prediction, its prompt and its own output."""

    def __init__(self, prompt: Sequence[Token], prediction: Sequence[int]) -> None:
        self._corpus: list[int] = []
        self._continuations: dict[tuple[int, ...], list[int]] = defaultdict(list)
        """For each unigram and bigram, the indexes in `_corpus` that follow it."""
        self._last_source = 0
        # The prompt's end precedes the prediction, so that the first draft already finds it.
        self._extend_corpus([*(prompt[-_MAX_MATCH_LENGTH:] if prediction else ()), *prediction, _SEPARATOR])
        self._prompt_start = len(self._corpus)

    def propose_tokens(self, tokens: Sequence[Token], max_count: int, free_count: int = 0) -> list[int]:
        """Return what followed the longest match of the end of `tokens`. A short match gets a short draft.

        `free_count` tokens cost almost nothing, and are proposed even after a match of one token.
        """
        self._extend_corpus(tokens[len(self._corpus) - self._prompt_start :])
        corpus = self._corpus
        indexes = self._continuations.get(tuple(corpus[-2:])) or self._continuations.get(tuple(corpus[-1:]))
        if not indexes or max_count < 1:
            return []
        nearest = bisect_left(indexes, self._last_source)  # a copy usually resumes where it diverged
        candidates = indexes[nearest : nearest + _CANDIDATE_COUNT] + indexes[-_CANDIDATE_COUNT:][::-1]
        source = max(candidates, key=self._measure_match)
        if confident_count := self._measure_match(source) - 1:
            self._last_source = source
        draft = corpus[source : source + min(max_count, max(free_count, confident_count))]
        return list(takewhile(lambda token: token != _SEPARATOR, draft))

    def _extend_corpus(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            for ngram in {tuple(self._corpus[-2:]), tuple(self._corpus[-1:])}:
                self._continuations[ngram].append(len(self._corpus))
            self._corpus.append(token if isinstance(token, int) else _SEPARATOR)

    def _measure_match(self, index: int) -> int:
        """Return how many tokens before `index` equal the corpus's last tokens."""
        limit, corpus = min(index, _MAX_MATCH_LENGTH), self._corpus
        return next((n for n in range(limit) if corpus[index - 1 - n] != corpus[-1 - n]), limit)

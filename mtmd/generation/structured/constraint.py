"""Constrained decoding: after any reasoning, only the tokens that a grammar allows."""

import re

import torch
from torch import Tensor

from mtmd.errors import PromptError
from mtmd.generation.backends.interface import Tokenizer, get_token_bytes
from mtmd.generation.detokenizer import REASONING_TAGS
from mtmd.generation.sequence import Sequence
from mtmd.generation.structured.grammar import Grammar
from mtmd.generation.structured.matcher import Matcher, MatcherState, advance_matchers

_MAX_WHITESPACE_BYTES = 64  # in a row, which a string could otherwise contain without end
_WHITESPACE = re.compile(rb"(\s|\\[nrt])*\\?")  # with JSON's escapes, of which a token may hold half


class GrammarConstraint:
    """One sequence's state in its grammar."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, open_mark: str, *, may_reason: bool) -> None:
        """`open_mark` is the marker that started reasoning, if the prompt ends inside some."""
        self._tokenizer = tokenizer.grammar_tokenizer
        self.matcher = Matcher(grammar.lark, tokenizer)
        draft = self._tokenizer.tokenize_str(grammar.forced_prefix)
        self.matched_ids = draft[: self.matcher.advance(draft).accepted_count]
        self.can_end = False
        self._draft_ids = list(self.matched_ids)
        self._forced_ids: list[int] = []
        self._reasoning_end = REASONING_TAGS.get(open_mark, "").encode()
        self._reasoning_starts = _find_reasoning_starts(tokenizer) if may_reason and not open_mark else {}
        self._tool_call_ids = self._tokenizer.tokenize_str(grammar.escape_marker, parse_special=True)
        self._is_unconstrained = False
        self._recent_bytes, self._whitespace_count = b"", 0

    def prepare_logits(self, logits: Tensor) -> bool:
        """Apply the rules that precede the grammar, and return whether its mask applies to this token."""
        if self._reasoning_starts and (start := self._reasoning_starts.get(int(logits.argmax()))):
            self._forced_ids, self._reasoning_end = list(start[0]), start[1]
        self._reasoning_starts = {}
        if self._tool_call_ids and not self._reasoning_end and int(logits.argmax()) == self._tool_call_ids[0]:
            self._forced_ids, self._tool_call_ids, self._is_unconstrained = self._tool_call_ids, [], True
        if not (self._forced_ids or self._is_unconstrained or self._reasoning_end):
            self._forced_ids, self._draft_ids = self._draft_ids, []
        if self._forced_ids:
            logits.fill_(-torch.inf)[self._forced_ids[0]] = 0
        elif self._reasoning_end:
            logits[self._tokenizer.eos_tokens] = -torch.inf
        return not (self._forced_ids or self._is_unconstrained or self._reasoning_end)

    def accept_token(self, token_id: int, logits: Tensor) -> bool:
        if self._forced_ids or self._is_unconstrained:
            del self._forced_ids[:1]
            return True
        text = get_token_bytes(self._tokenizer, token_id)
        if self._reasoning_end:
            return self._accept_reasoning(self._recent_bytes + text)
        is_whitespace = _WHITESPACE.fullmatch(self._recent_bytes + text) is not None
        if is_whitespace and self._whitespace_count >= _MAX_WHITESPACE_BYTES and logits.isfinite().sum() > 1:
            return False
        if token_id in self._tokenizer.eos_tokens and not self.can_end:
            raise PromptError(f"the JSON schema spells {text.decode()}, which would end the model's reply")
        self._whitespace_count = self._whitespace_count + len(text) if is_whitespace else 0
        self._recent_bytes = b"\\" if text.endswith(b"\\") else b""
        self._tool_call_ids = self._tool_call_ids if is_whitespace else []
        self.matched_ids.append(token_id)
        return True

    def _accept_reasoning(self, recent_bytes: bytes) -> bool:
        _, end_marker, remainder = recent_bytes.partition(self._reasoning_end)
        if remainder.strip():  # this token would end the reasoning, and start the answer unchecked
            return False
        self._recent_bytes = b"" if end_marker else recent_bytes[-len(self._reasoning_end) :]
        self._reasoning_end = b"" if end_marker else self._reasoning_end
        return True


def apply_grammar_masks(logits: Tensor, sequences: list[Sequence]) -> None:
    """The logits processor. One request to the matchers' process gives the masks of the whole batch."""
    constraints = {
        row: constraint
        for row, sequence in enumerate(sequences)
        if isinstance(constraint := sequence.constraint, GrammarConstraint)
        and not sequence.error
        and constraint.prepare_logits(logits[row])
    }
    states = advance_matchers([(each.matcher, each.matched_ids) for each in constraints.values()])
    masks: dict[int, bytes] = {}
    for (row, constraint), state in zip(constraints.items(), states, strict=True):
        if not isinstance(state, MatcherState):
            sequences[row].error = state
        elif state.accepted_count < len(constraint.matched_ids):
            token_id = constraint.matched_ids[state.accepted_count]
            sequences[row].error = PromptError(
                f"grammar matcher rejected token {token_id}, which it had allowed"
            )
        else:
            # The model's head may be wider or narrower than its tokenizer.
            masks[row] = state.allowed[: logits.shape[1]].ljust(logits.shape[1], b"\0")
            constraint.can_end = state.can_end
    if masks:
        is_allowed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(logits.device)
        logits[list(masks)] = logits[list(masks)].masked_fill(
            is_allowed.view(len(masks), -1) == 0, -torch.inf
        )


def _find_reasoning_starts(tokenizer: Tokenizer) -> dict[int, tuple[list[int], bytes]]:
    """Return the markers that may start reasoning, by their first token: all their tokens, and their end."""
    starts = {}
    for marker, end_marker in REASONING_TAGS.items():
        token_ids = tokenizer.grammar_tokenizer.tokenize_str(marker, parse_special=True)
        # A model that was not trained on <think> may still prefer to start with "<".
        if len(token_ids) == 1 or not marker.isascii() or marker in (tokenizer.template or ""):
            starts[token_ids[0]] = token_ids, end_marker.encode()
    return starts

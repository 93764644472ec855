"""Incremental detokenization: complete characters, reasoning split from the answer, and stop strings."""

from collections.abc import Sequence

from mtmd.generation.backends.interface import Tokenizer

REASONING_TAGS = {
    "<think>": "</think>",
    "◁think▷": "◁/think▷",  # Kimi-VL
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Ministral
    "<mm:think>": "</mm:think>",  # MiniMax-M3
}
"""Maps each opening reasoning tag to its closing tag."""
_SKIP_REASONING_TAG = "</mm:think>"  # MiniMax-M3 starts a reply with this when it skips reasoning


def find_open_tag(prompt_end: str, *, continues: bool = False) -> str:
    """Return the opening tag if `prompt_end` ends inside a reasoning block, or else "".

    If the reply `continues` a turn, `prompt_end` is that turn, and only a tag at its start opens reasoning.
    """
    for tag, closing_tag in REASONING_TAGS.items():
        is_inside = prompt_end.lstrip().startswith(tag) and closing_tag not in prompt_end
        if is_inside if continues else prompt_end.rstrip().endswith(tag):
            return tag
    return ""


class IncrementalDetokenizer:
    """Decodes one reply, token by token, into `reasoning` and `answer`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_end: str, stops: Sequence[str], *, continues: bool = False
    ) -> None:
        """If the reply `continues` a text, its leading whitespace is preserved."""
        self.answer = self.reasoning = ""
        self.stopped = False
        self.tokenizer, self._stops = tokenizer, stops
        self._text = find_open_tag(prompt_end, continues=continues)
        self._continues = continues
        self._is_in_answer = continues and not self._text and bool(prompt_end.strip())
        # A token's text can depend on the previous token, so the last decoded tokens are kept as context.
        self._context: list[int] = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that `token` adds to the answer. Text that may still change is buffered."""
        self._pending.append(token)
        return self._advance(final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._advance(final=True)

    def _advance(self, final: bool) -> str:
        context_length = len(self.tokenizer.detokenize(self._context))
        new_text = self.tokenizer.detokenize(self._context + self._pending)[context_length:]
        if new_text and (final or not new_text.endswith("\ufffd")):
            self._text += new_text
            self._context, self._pending = self._pending, []
        answer = self._text.lstrip()
        if self._is_in_answer:
            answer = self._text
        elif answer.startswith(_SKIP_REASONING_TAG):
            answer = answer.removeprefix(_SKIP_REASONING_TAG).lstrip()
        elif opening := next((tag for tag in REASONING_TAGS if answer.startswith(tag)), None):
            reasoning, is_closed, answer = answer.removeprefix(opening).partition(REASONING_TAGS[opening])
            if not is_closed and not final:
                reasoning = strip_partial_match([REASONING_TAGS[opening]], reasoning, len(self.reasoning))
            self.reasoning, answer = reasoning.strip(), answer.lstrip()
        elif not final and any(tag.startswith(answer) for tag in (*REASONING_TAGS, _SKIP_REASONING_TAG)):
            answer = ""
        elif self._continues:
            answer = self._text
        answer = self._truncate_at_stop(answer, final)
        delta, self.answer = answer[len(self.answer) :], answer
        return delta

    def _truncate_at_stop(self, answer: str, final: bool) -> str:
        start = len(self.answer)
        if stop_indices := [index for stop in self._stops if (index := answer.find(stop, start)) >= 0]:
            self.stopped = True
            return answer[: min(stop_indices)]
        return answer if final else strip_partial_match(self._stops, answer, start)


def strip_partial_match(markers: Sequence[str], text: str, start: int) -> str:
    """Remove a suffix of `text`, at or after `start`, that is a prefix of one of `markers`."""
    offsets = (i for i in range(start, len(text)) if any(marker.startswith(text[i:]) for marker in markers))
    return text[: next(offsets, None)]

"""Keeping a user's text from turning into special tokens on its way through a chat template."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mtmd.generation.backends.interface import Tokenizer

# Unicode reserves these noncharacters for a program's own use.
_OPEN, _CLOSE, SLOT = "\ufdd0", "\ufdd1", "\ufdd2"
_ESCAPED = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


class Escaper:
    """Hides special tokens' spellings from the template, and tokenizes them as plain text after it."""

    def __init__(self, tokenizer: Tokenizer, placeholders: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        # A NUL would end the text in llama.cpp's templates.
        self._guarded = sorted({*tokenizer.special, *placeholders, _OPEN, SLOT, "\0"} - {""})
        self._numbers = {text: number for number, text in enumerate(self._guarded)}
        self._any_guarded, self._any_special = _any_of(self._guarded), _any_of(tokenizer.special)

    def escape(self, text: str) -> str:
        return self._any_guarded.sub(lambda match: f"{_OPEN}{self._numbers[match[0]]}{_CLOSE}", text)

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape_json, value))
        return self.escape(value.encode(errors="replace").decode()) if isinstance(value, str) else value

    def tokenize(self, text: str) -> list[int]:
        """Read the special tokens that are spelled out as such, and the escaped ones as plain text."""
        if _OPEN not in text:
            return self._tokenizer.tokenize(text, special=True)
        tokens = []
        for index, piece in enumerate(self._any_special.split(text)):
            plain = _ESCAPED.sub(lambda match: self._guarded[int(match[1])], piece)
            tokens += self._tokenizer.tokenize(plain, special=index % 2 == 1) if plain else []
        return tokens

    def tokenize_after(self, previous: str, text: str) -> list[int]:
        """Read text behind a special token: alone, Llama's tokenizer would start it with a space."""
        is_known = previous in self._tokenizer.special
        return self.tokenize(previous + text)[1:] if is_known else self.tokenize(text)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

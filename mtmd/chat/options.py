"""How one reply is to be made."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mtmd.chat.prompt import Ending
from mtmd.errors import PromptError
from mtmd.generation.sequence import UNSET, SamplingParams
from mtmd.generation.structured.grammar import Grammar, compile_gbnf, compile_json_schema
from mtmd.preprocess.budget import Budget


@dataclass(frozen=True, kw_only=True)
class ReplyOptions(SamplingParams):
    """The validated options of `Chat.generate`."""

    stop: str | Sequence[str] | None = ()
    thinking: bool | None = None
    continue_final_message: bool = False
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    prediction: str | None = None

    def __post_init__(self) -> None:
        Budget(self.image_min_tokens, self.image_max_tokens)
        super().__post_init__()
        if not isinstance(self.stops, Sequence) or not all(isinstance(s, str) and s for s in self.stops):
            raise PromptError("stop must be a string or a list of strings, none of them empty")
        if not isinstance(self.prediction, str | None):
            raise PromptError(f"prediction must be a string, not {self.prediction!r:.60}")
        if not isinstance(self.grammar, str | None):
            raise PromptError(f"grammar must be a string in GBNF, not {self.grammar!r:.60}")
        if self.grammar is not None and self.json_schema is not None:
            raise PromptError("grammar and json_schema are mutually exclusive")
        if self.compiled_grammar and self.continue_final_message:
            raise PromptError(
                "a reply under a schema or a grammar starts afresh, so it cannot continue a message"
            )

    @property
    def budget(self) -> Budget:
        return Budget(self.image_min_tokens, self.image_max_tokens)

    @cached_property
    def compiled_grammar(self) -> Grammar | None:
        if self.grammar is not None:
            return compile_gbnf(self.grammar)
        return None if self.json_schema is None else compile_json_schema(self.json_schema)

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def limit(self) -> int:
        return sys.maxsize if self.max_new_tokens in (None, UNSET) else int(self.max_new_tokens or 0)

    @property
    def ending(self) -> Ending:
        return "open turn" if self.continue_final_message else "new turn"

"""Refusing a prompt that the context cannot hold, with a token budget that it could."""

import re
from collections.abc import Sequence

from mtmd.config import Config
from mtmd.errors import Hint, PromptError
from mtmd.models.families import VLM_FAMILIES
from mtmd.types import Layout

_MARKER = re.compile(r"<[^<>]*>")
_MOST_REPLY_ROOM = 512


class ContextError(PromptError):
    """A prompt is longer than the context."""


def too_long(tokens: str, context: int, advice: list[Hint]) -> ContextError:
    return ContextError(
        f"the prompt has {tokens} tokens, and the context holds {context} with the reply",
        *advice or (Hint("shorten it"), Hint("lower {}", "image_max_tokens")),
        Hint("raise {}", "context"),
    )


def tokens_with_markers(layout: Layout) -> int:
    """Count an item's tokens and its markers', at the most: any other character may be a token."""
    parts = VLM_FAMILIES[layout.family].iter_prompt_parts(layout)
    return sum(len(_MARKER.sub("<", part) if isinstance(part, str) else part) for part in parts)


def budget_advice(config: Config, layouts: Sequence[Layout], text_tokens: int, context: int) -> list[Hint]:
    """Look for a budget that also leaves some room for a reply."""
    room = context - text_tokens - min(context // 8, _MOST_REPLY_ROOM)
    if any(layout.sound for layout in layouts):  # a budget cannot shrink it
        return [Hint("send less sound")]
    if room < 1 or not layouts:
        return []

    def cost(layout: Layout, budget: int) -> int:
        if layout.tokens <= budget:
            return tokens_with_markers(layout)
        if layout.is_video:  # it may keep all its frames, and so all their markers
            return budget + tokens_with_markers(layout) - layout.tokens
        return tokens_with_markers(config.preprocessing.sizing.shrink(config, layout, budget))

    least = max(config.preprocessing.sizing.shrink(config, layout, 1).tokens for layout in layouts)
    budget = min(room, max(layout.tokens for layout in layouts))
    while budget >= least:
        if sum(cost(layout, budget) for layout in layouts) <= room:
            return [Hint("{} would fit", "image_max_tokens", budget)]
        budget = max(least, budget * 3 // 4) if budget > least else 0
    return [
        Hint(f"no budget fits {len(layouts)} items, so send fewer"),
        Hint("pick some with {}", "pages"),
    ]

"""Rewriting a conversation for a chat template that refuses it, or drops a part of it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, groupby

from mtmd.chat.calls import CallFormat
from mtmd.chat.messages import Message, Slot

STAND_IN = re.compile("f3a1_words_[0-9]+_")
_BETWEEN = {("system", "assistant"): "user", ("tool", "user"): "assistant"}
_BLANK = " "  # Mistral's templates refuse an empty turn


def rewrites(messages: Sequence[Message], call_format: CallFormat | None) -> Iterator[list[Message]]:
    """Yield ever plainer forms of a conversation. Each has all its words and media, in their order."""
    form = list(messages) if call_format else list(map(_with_calls_as_words, messages))
    holds_names = call_format is not None and call_format.ids_hold_names
    yield (form := _with_new_ids(form, "functions.{name}:{number}") if holds_names else form)
    yield (form := _with_one_system_message(form))
    yield _alternating(form := form if holds_names else _with_new_ids(form, "{number:09}"))  # Mistral's
    yield _alternating(_with_words_after_calls(form))
    yield _alternating(form := [_with_calls_as_words(_as_user(message, "tool")) for message in form])
    yield _alternating([_as_user(message, "system") for message in form])


def outlined(messages: list[Message]) -> tuple[list[Message], set[str]]:
    """Put a stand-in for each text and each call's arguments, to see which ones a template writes."""
    outline, used = [], set[str]()

    def stand_in() -> str:
        used.add(name := f"f3a1_words_{len(used)}_")
        return name

    for message in messages:
        fields = dict(message.fields)
        if calls := fields.get("tool_calls"):
            fields["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"key": stand_in()}}} for call in calls
            ]
        parts = [part if isinstance(part, Slot) else stand_in() for part in message.parts]
        outline.append(Message(message.role, parts, fields))
    return outline, used


def _with_calls_as_words(message: Message) -> Message:
    fields = dict(message.fields)
    if not (calls := fields.pop("tool_calls", None)):
        return message
    words = "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
    return Message(message.role, joined([message.parts, [words]], "\n"), fields)


def _with_new_ids(messages: list[Message], pattern: str) -> list[Message]:
    ids, numbers, renamed = dict[str | None, str](), count(), []
    for message in messages:
        fields = dict(message.fields)
        if "tool_calls" in fields:
            fields["tool_calls"] = calls = list(map(dict, fields["tool_calls"]))
            for call in calls:
                new = pattern.format(name=call["function"]["name"], number=next(numbers))
                ids[call["id"]], call["id"] = new, new
        if message.role == "tool" and fields.get("tool_call_id") in ids:
            fields["tool_call_id"] = ids[fields["tool_call_id"]]
        renamed.append(replace(message, fields=fields))
    return renamed


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the opening system messages. A later one stays in its place, as the user's."""
    opening = next((n for n, message in enumerate(messages) if message.role != "system"), len(messages))
    return [*_alternating(messages[:opening]), *(_as_user(m, "system") for m in messages[opening:])]


def _with_words_after_calls(messages: list[Message]) -> list[Message]:
    """Some templates write only the calls of a turn, so its words go before their result."""
    moved = list(messages)
    for number, message in enumerate(messages[:-1]):
        if "tool_calls" in message.fields and (result := messages[number + 1]).role == "tool":
            moved[number] = replace(message, parts=[])
            moved[number + 1] = replace(result, parts=joined([message.parts, result.parts]))
    return moved


def _alternating(messages: list[Message]) -> list[Message]:
    """Join turns of one role, and put a blank turn wherever the user's or the assistant's is missing."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if missing := _BETWEEN.get((turns[-1].role if turns else "system", role)):
            turns.append(Message(missing, [_BLANK]))
        alike = list(run)
        turns += alike if role == "tool" else [_as_one(alike)]
    return turns


def _as_one(run: list[Message]) -> Message:
    fields = {
        "tool_calls": [call for message in run for call in message.fields.get("tool_calls", ())],
        "reasoning_content": "\n\n".join(filter(None, (m.fields.get("reasoning_content") for m in run))),
    }
    parts = joined(message.parts for message in run) or ([] if fields["tool_calls"] else [_BLANK])
    return Message(run[0].role, parts, {key: value for key, value in fields.items() if value})


def _as_user(message: Message, role: str) -> Message:
    return Message("user", message.parts) if message.role == role else message


def joined(contents: Iterable[Sequence[str | Slot]], gap: str = "\n\n") -> list[str | Slot]:
    """Chain the parts of messages. Texts that meet become one, with `gap` between them."""
    parts: list[str | Slot] = []
    for is_text, run in groupby(chain(*contents), lambda part: isinstance(part, str)):
        alike = list(run)
        parts += [gap.join(map(str, alike))] if is_text else alike
    return parts

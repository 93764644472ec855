"""Reading the tool calls in a reply.

Each family has its own way to write them, which is learnt by rendering made-up calls with its chat template.
"""

import ast
import json
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from mtmd.chat.template import Template
from mtmd.generation.structured.schema import resolve_ref

_NAME, _WORDS, _ASKED = "f3a1_name", "f3a1_words", "f3a1_asked"
_ARGUMENTS = {"f3a1_key_a": "f3a1_value_a", "f3a1_key_b": "f3a1_value_b"}
_HARDER = {"f3a1_key_a": "a <b>\nc", "number": 3, "switch": True, "nested": {"list": [1, "a"]}}
_PLAIN_ID = "f3a1c07e5"  # Mistral's templates insist on nine letters and digits
_TAG = r"<[^<>]+>|\[[A-Z_]+\]"
_REASONING = re.compile(r"^\s*(<[^<>]*think[^<>]*>\s*)+")
_CDATA = re.compile(r"\A<!\[CDATA\[(.*)]]>\Z", re.S)
_BAD_JSON = ValueError, RecursionError

_Reader = Callable[[str, Mapping[str, Any]], tuple[dict[str, Any], int]]
"""Takes the text after a tool's name and its schema, and returns the arguments and where they end."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    marker: str
    """What the calls of a reply start with."""
    lead: str
    """What stands before each one's name."""
    read_arguments: _Reader
    ids_hold_names: bool
    """Kimi's templates write a call's id alone, which is `functions.NAME:NUMBER`."""

    def read(self, text: str, tools: Mapping[str, Mapping[str, Any]]) -> list[Call]:
        """Read the calls from the marker on. If any is broken or of an unknown tool, there are none."""
        calls, pattern = [], re.compile(rf"{_loosely(self.lead)}\s*([\w.-]+)")
        while found := pattern.search(text):
            if found[1] not in tools:
                return []
            try:
                arguments, end = self.read_arguments(text := text[found.end() :], tools[found[1]])
            except _BAD_JSON:
                return []
            calls.append(Call(found[1], arguments))
            text = text[end:]
        return calls

    def extract_trailing_texts(self, text: str) -> list[str]:
        """Return the text after each block of calls, if `marker` is a tag `<x>` that `</x>` closes."""
        closing_tag = f"</{self.marker[1:]}"
        blocks = text.split(self.marker)[1:]
        return [block.rpartition(closing_tag)[2].strip() for block in blocks if closing_tag in block]


def learn_format(template: Template, as_content: Callable[[str], object]) -> CallFormat | None:
    """Return None unless the template shows the tools, and a call that it writes can be read back."""
    properties = {key: {"type": "string", "description": "A"} for key in _ARGUMENTS}
    schema = {"type": "object", "properties": properties, "required": list(_ARGUMENTS)}
    tools = [{"type": "function", "function": {"name": _NAME, "description": "A", "parameters": schema}}]
    question = {"role": "user", "content": as_content(_ASKED)}

    def turn(words: str, *all_arguments: object) -> str:
        functions = [{"name": _NAME, "arguments": arguments} for arguments in all_arguments]
        calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
        answer = {"role": "assistant", "content": as_content(words)} | (
            {"tool_calls": calls} if calls else {}
        )
        return template.attempt([question, answer], opens_turn=False, tools=tools).rpartition(_ASKED)[2]

    if _NAME not in template.attempt([question], tools=tools):
        return None
    for call_id in (_PLAIN_ID, f"functions.{_NAME}:0"):
        opening, name, rest = turn("", _ARGUMENTS).partition(_NAME)
        opening = _REASONING.sub("", opening[len(_shared_start(opening, turn(_WORDS))) :]).strip()
        if name and opening and (reader := _reader_of(rest)):
            tag = re.match(_TAG, opening)
            last = re.search(rf"(?:{_TAG}|(?:<[^<>]*|\"?\w+\"?\W*))$", opening)
            found = CallFormat(
                tag[0] if tag else opening, last[0] if last else opening, reader, call_id != _PLAIN_ID
            )
            sample = turn("", _HARDER, _HARDER) or turn("", _HARDER)  # some allow only one call
            expected = [Call(_NAME, _HARDER)] * sample.count("switch")
            if expected and found.read(sample[sample.find(found.marker) :], {_NAME: schema}) == expected:
                return found
    return None


def _reader_of(sample: str) -> _Reader | None:
    """Choose a reader of arguments by what follows the made-up call's name."""
    between = re.split("|".join(part for pair in _ARGUMENTS.items() for part in pair), sample)
    if len(between) != 5:
        return None
    to_key, to_value, to_next_key, _, to_end = between
    if to_key.rstrip().endswith('"') and "{" in to_key:
        return _json_reader(to_key.count("{"), None)
    if to_key.endswith("{") and to_value.startswith(":"):  # Gemma 4's: bare keys, and a token for a quote
        return _json_reader(1, to_value[1:])
    after_value, before_key = _shared_start(to_next_key, to_end), to_next_key[to_next_key.rfind("<") :]
    closing = re.search(_TAG, to_end[len(after_value) :])
    if not (after_value.strip() and before_key.startswith("<") and closing):
        return None
    return _tag_reader(before_key, to_value, after_value.rstrip(), closing[0])


def _json_reader(braces: int, quote: str | None) -> _Reader:
    def read(text: str, _: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        start = -1
        for _brace in range(braces):
            start = text.index("{", start + 1)
        if quote is None:
            return json.JSONDecoder().raw_decode(text, start)
        parts, depth = [], 0
        for found in re.finditer(
            rf"{re.escape(quote)}(.*?){re.escape(quote)}|([^\s{{}}\[\],:]+(?=:))|.", text[start:], re.S
        ):
            word = found[1] if found[2] is None else found[2]
            parts.append(found[0] if word is None else json.dumps(word))
            if not (depth := depth + {"{": 1, "}": -1}.get(found[0], 0)):
                return json.loads("".join(parts)), start + found.end()
        raise ValueError("the call has no end")

    return read


def _tag_reader(before_key: str, to_value: str, after_value: str, closing: str) -> _Reader:
    """As in Qwen3.5, MiMo, GLM and MiniMax. A value is bare text, so only its schema tells "1" from 1."""
    step = re.compile(
        rf"{_loosely(before_key)}([^<>]+?){_loosely(to_value)}{_line_end(to_value[-1:])}(.*?)"
        rf"{_line_end(after_value[:1])}{_loosely(after_value)}|{re.escape(closing)}",
        re.S,
    )

    def read(text: str, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        arguments: dict[str, Any] = {}
        for found in step.finditer(text):
            if found[1] is None:
                return arguments, found.end()
            arguments[found[1]] = _typed(_CDATA.sub(r"\1", found[2]), schema, found[1])
        raise ValueError("the call has no end")

    return read


def _typed(text: str, schema: Mapping[str, Any], key: str) -> Any:
    about = schema["properties"].get(key) if isinstance(schema.get("properties"), dict) else None
    kinds = _kinds(about, schema)
    if "string" not in kinds or ("null" in kinds and text in ("null", "None")):
        with suppress(*_BAD_JSON):
            return json.loads(text)
        with suppress(
            *_BAD_JSON, SyntaxError, TypeError, MemoryError
        ):  # templates print True, as Python does
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def _kinds(about: Any, root: Mapping[str, Any], depth: int = 4) -> str:
    """Return a text that names each JSON type that a schema allows, through its references and choices."""
    if not isinstance(about, dict) or not depth:
        return ""

    def listed(*keys: str) -> list[Any]:
        return [each for key in keys if isinstance(about.get(key), list) for each in about[key]]

    parts = [resolve_ref(about, root), *listed("anyOf", "oneOf", "allOf")]
    inner = [_kinds(part, root, depth - 1) for part in parts[:16]]
    has_words = any(isinstance(value, str) for value in (about.get("const"), *listed("enum")))
    return " ".join([str(about.get("type")), "string" * has_words, *inner])


def _shared_start(first: str, second: str) -> str:
    """Return the common prefix, without a tag that it cuts."""
    length = sum(takewhile(bool, map(operator.eq, first, second)))
    return re.sub(r"(<[^<>]*|\[[A-Z_]*)$", "", first[:length])


def _loosely(text: str) -> str:
    """Return a pattern for a text whose white space, or attribute for a value's type, may differ."""
    return re.sub(r'="(true|string)"', r'="\\w+"', r"\s*".join(map(re.escape, text.split())))


def _line_end(character: str) -> str:
    return r"\n?" if character == "\n" else ""

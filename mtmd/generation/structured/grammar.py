"""Compiles JSON Schemas and GBNF to llguidance grammars. Both are validated before any model loads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from mtmd.errors import PromptError, brief
from mtmd.generation.structured.gbnf import convert_gbnf
from mtmd.generation.structured.matcher import CHECKER, check
from mtmd.generation.structured.schema import COMBINATORS, normalize_schema
from mtmd.interruption import raise_if_cancelled

# If whitespace is unconstrained, a small model can generate it indefinitely.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_START = r"start: /[ \n]{1,2}/? "  # the whitespace that models usually emit after the prompt
_MAX_CHARACTERS = 2**18
_KEYWORDS = {*COMBINATORS, "type", "properties", "required", "additionalProperties", "items", "prefixItems"}
_KEYWORDS |= {"enum", "const", "pattern", "patternProperties", "not", "if", "uniqueItems"}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "anyOf", "oneOf"}
_ANNOTATIONS = {"$schema", "$id", "title", "description"}


class Grammar(NamedTuple):
    """A validated grammar in Lark syntax."""

    lark: str
    escape_marker: str = ""
    """A tool call marker. A reply that starts with it is unconstrained."""
    forced_prefix: str = ""
    """The reply is forced to start with the longest prefix of this text that the grammar accepts."""


def compile_json_schema(schema: object) -> Grammar:
    return Grammar(_START + _build_json_rule(schema, "the JSON schema"))


@lru_cache(maxsize=128)
def compile_gbnf(gbnf: str) -> Grammar:
    _check_length(len(gbnf), "the grammar")
    with _report_unsupported("the grammar"):
        check(convert_gbnf(gbnf, mask_tokens=True))
    return Grammar(convert_gbnf(gbnf))


def compile_text_grammar(prefix: str, definition: str, name: str, *, is_regex: bool) -> Grammar:
    """Accept `prefix`, followed by a match of `definition`: a Lark grammar, or a regex if `is_regex`."""
    from llguidance import regex_to_lark

    _check_length(len(definition), name)
    body = f"start: /{regex_to_lark(definition, '')}/" if is_regex else definition
    parts = [{"lark_grammar": f"start: {json.dumps(prefix)} @own"}, {"name": "own", "lark_grammar": body}]
    with _report_unsupported(name):
        check(lark := json.dumps({"grammars": parts}))
    return Grammar(lark)


def compile_tool_calls(parameters: Mapping[str, object]) -> Grammar:
    """Accept `{"name": ..., "arguments": ...}` for any tool in `parameters`, which maps names to schemas."""
    _check_length(sum(len(json.dumps(schema)) for schema in parameters.values()), "the list of tools")
    calls = []
    for name, schema in parameters.items():
        prefix = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        calls.append(f'{prefix} {_build_json_rule(schema, f"the schema of the tool {name}")} "}}"')
    return Grammar(f"{_START}({' | '.join(calls)})")


def _build_json_rule(schema: object, name: str) -> str:
    if not isinstance(schema, Mapping):
        raise PromptError(f"{name} must be a JSON object, not {schema!r:.60}")
    try:
        text = json.dumps(dict(schema), allow_nan=False)
        _check_length(len(text), name)
        return _compile_schema(text, name)
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"{name} is not JSON: {brief(error)}") from error


def _check_length(length: int, name: str) -> None:
    if length > _MAX_CHARACTERS:
        raise PromptError(f"{name} has {length:,} characters, and the limit is {_MAX_CHARACTERS:,}")


@contextmanager
def _report_unsupported(name: str) -> Iterator[None]:
    raise_if_cancelled()
    try:
        yield
    except PromptError as error:
        raise PromptError(f"{name} is not supported: {error}") from error


@lru_cache(maxsize=128)
def _compile_schema(text: str, name: str) -> str:
    schema = json.loads(text)
    if not schema.keys() & _KEYWORDS and (unknown := [k for k in schema if k not in _ANNOTATIONS]):
        hint = 'start with {"type": "object", "properties": ...}'
        if "schema" in unknown:
            hint = "pass only the value of its schema key"
        raise PromptError(f"{name} would allow anything, since {unknown[0]!r:.40} is not a keyword; {hint}")
    with _report_unsupported(name):
        schema = json.loads(CHECKER.run(normalize_schema, text))
        # The open schema must compile too: that proves a oneOf's branches disjoint, and safe to close.
        check(_START + (rule := f"%json {json.dumps(schema | _JSON_STYLE)}"))
    with suppress(PromptError):
        closed = _close_objects(schema, '"allOf"' not in text)
        check(_START + (closed_rule := f"%json {json.dumps(closed | _JSON_STYLE)}"))
        return closed_rule
    return rule


def _close_objects(schema: Any, with_definitions: bool = False) -> Any:
    """As in llama.cpp, default `additionalProperties` to false in an object that lists all its properties."""
    if not isinstance(schema, dict):
        return list(map(_close_objects, schema)) if isinstance(schema, list) else schema
    if schema.get("properties") and schema.keys() & COMBINATORS:
        return schema
    closed = {"additionalProperties": False} if schema.get("properties") else {}
    children = {k: _close_objects(v) for k, v in schema.items() if k in _SUBSCHEMA_KEYWORDS}
    for key in ("properties", "$defs", "definitions") if with_definitions else ("properties",):
        if isinstance(schema.get(key), dict):
            children[key] = {name: _close_objects(part) for name, part in schema[key].items()}
    return closed | schema | children

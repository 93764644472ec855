"""What a request's tools and response format ask of the model, and the calls in its reply."""

import json
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from mtmd.chat.calls import Call, CallFormat
from mtmd.chat.reply import Reply
from mtmd.errors import PromptError
from mtmd.generation.backends.interface import Tokenizer
from mtmd.generation.detokenizer import strip_partial_match
from mtmd.generation.structured.grammar import (
    Grammar,
    compile_json_schema,
    compile_text_grammar,
    compile_tool_calls,
)
from mtmd.generation.structured.matcher import Matcher
from mtmd.generation.structured.schema import resolve_ref
from mtmd.server.refusals import invalid
from mtmd.server.responses_schema import ResponsesRequest
from mtmd.server.schema import AllowedChoice, ChatRequest, Custom, Function, InputGrammar

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OPENING = "input:\n"  # a reply loses the white space at its start, which a tool's grammar may need


@dataclass(frozen=True)
class Callee:
    """A tool as the model knows it. A custom one is a function whose one argument is its text."""

    name: str
    description: str
    parameters: dict[str, Any]
    is_strict: bool | None
    """False also permits a schema that cannot be enforced, even in a forced call."""
    is_custom: bool = False
    syntax: InputGrammar | None = None

    @classmethod
    def of(cls, tool: Function | Custom) -> Self:
        words = tool.description or ""
        if isinstance(tool, Function):
            return cls(tool.name, words, tool.parameters, tool.strict)
        if syntax := tool.format.grammar if tool.format else None:
            words += f"\nThe input must match this {syntax.syntax} grammar:\n{syntax.definition}"
        return cls(tool.name, words.strip(), _ONE_TEXT, is_strict=True, is_custom=True, syntax=syntax)

    def shown(self) -> dict[str, Any]:
        function = {"description": self.description, "name": self.name, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def is_enforceable(self) -> bool:
        try:
            compile_tool_calls({self.name: _of_arguments(self.parameters)})
        except PromptError:
            return False
        return True

    def get_enforced_schema(self) -> dict[str, Any]:
        if self.is_strict is False and not self.is_enforceable():
            return {"type": "object"}
        return _of_arguments(self.parameters)

    def grammar(self) -> Grammar:
        """Allow one call of it, as `spell` writes it."""
        if not self.syntax:
            return compile_tool_calls({self.name: self.get_enforced_schema()})
        name, is_regex = f"the grammar of the tool {self.name}", self.syntax.syntax == "regex"
        return compile_text_grammar(_OPENING, self.syntax.definition, name, is_regex=is_regex)

    def spell(self, arguments: dict[str, Any]) -> str:
        if self.syntax:
            return f"{_OPENING}{arguments.get('input', '')}"
        ordered = _order_keys(arguments, [self.parameters], self.parameters)
        return json.dumps({"name": self.name, "arguments": ordered}, ensure_ascii=False)

    def read(self, text: str) -> Call:
        return Call(self.name, {"input": text.removeprefix(_OPENING)}) if self.syntax else _read_json(text)


@dataclass(frozen=True)
class Calling:
    """How a reply divides into words and calls."""

    tools: dict[str, Callee] = field(default_factory=dict)
    """Those that it may call."""
    shown: Sequence[dict[str, Any]] = ()
    """The tools that the prompt lists."""
    format: CallFormat | None = None
    read_forced: Callable[[str], Call] | None = None
    """If there is one, the whole reply is one call, under a grammar."""
    most: int | None = None
    unsure: dict[str, Grammar] = field(default_factory=dict)
    """The grammars of strict tools whose calls must be checked afterwards."""

    def words_so_far(self, text: str) -> str:
        if self.read_forced or not self.format:
            return "" if self.read_forced else text
        words, marker = text.partition(self.format.marker)[0], self.format.marker
        return strip_partial_match([marker], words, max(0, len(words) - len(marker))).rstrip()

    def divide(self, reply: Reply) -> tuple[str, list[Call]]:
        """Return the words and the calls. What is no whole call stays words."""
        words, calls = "", list[Call]()
        if self.read_forced:
            calls = [self.read_forced(reply.text)] if reply.finish_reason == "stop" else []
        elif self.format:
            words, marker, rest = reply.text.partition(self.format.marker)
            schemas = {name: tool.parameters for name, tool in self.tools.items()}
            calls = self.format.read(marker + rest, schemas)[: self.most]
            texts = words.rstrip(), *self.format.extract_trailing_texts(marker + rest)
            words = "\n".join(filter(None, texts))
        return words.rstrip() if calls else reply.text, calls

    def mending(self, call: Call, vocabulary: Tokenizer) -> Grammar | None:
        """If a call breaks its strict tool's grammar, return that grammar with the call as its draft."""
        if call.name not in self.unsure:
            return None
        draft = self.tools[call.name].spell(call.arguments).encode(errors="replace").decode()
        tokens = vocabulary.grammar_tokenizer.tokenize_str(draft)
        state = Matcher(self.unsure[call.name].lark, vocabulary).advance(tokens)
        is_sound = state.accepted_count == len(tokens) and state.can_end
        return None if is_sound else self.unsure[call.name]._replace(forced_prefix=draft)

    def written(self, number: int, call: Call) -> dict[str, Any]:
        """Return it in OpenAI's form."""
        holds_name = self.format and self.format.ids_hold_names  # if not, Mistral needs nine characters
        call_id = f"functions.{call.name}:{number}" if holds_name else uuid.uuid4().hex[:9]
        if self.tools[call.name].is_custom:
            custom = {"name": call.name, "input": str(call.arguments.get("input", ""))}
            return {"id": call_id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        return {"id": call_id, "type": "function", "function": function}


def resolve_strict_defaults(request: ResponsesRequest, chat_request: ChatRequest) -> None:
    """Make each function that omits `strict` strict if its schema can be enforced, in both requests."""
    for flat_tool, tool in zip(request.tools or (), chat_request.tools or (), strict=True):
        if tool.function and tool.function.strict is None:
            flat_tool.strict = tool.function.strict = Callee.of(tool.function).is_enforceable()


def plan_calls(request: ChatRequest, call_format: CallFormat | None) -> tuple[Calling, Grammar | None]:
    """Return how the reply may call tools, and the grammar that it must follow."""
    offered = {tool.callable.name: Callee.of(tool.callable) for tool in request.tools or () if tool.callable}
    (mode, tools), schema = _chosen(request, offered), request.schema_of_reply()
    if mode == "required":
        shown = [tool.shown() for tool in offered.values() if call_format]
        if len(tools) == 1:
            [tool] = tools.values()
            return Calling(tools, shown, call_format, tool.read), tool.grammar()
        forced = compile_tool_calls({name: tool.get_enforced_schema() for name, tool in tools.items()})
        unsure = {name: tool.grammar() for name, tool in tools.items() if tool.syntax}
        return Calling(tools, shown, call_format, _read_json, unsure=unsure), forced
    grammar = None if schema is None else compile_json_schema(schema)
    if mode == "none" or not tools or call_format is None:
        return Calling(), grammar
    unsure = {name: tool.grammar() for name, tool in tools.items() if tool.is_strict}
    most = 1 if request.parallel_tool_calls is False else None
    # A marker such as {"name" could be the start of the JSON too.
    way_out = call_format.marker if call_format.marker.startswith(("<", "[")) else ""
    calling = Calling(tools, [tool.shown() for tool in tools.values()], call_format, most=most, unsure=unsure)
    return calling, grammar and grammar._replace(escape_marker=way_out)


def _order_keys(value: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    """Sort keys into the schema's order at every depth, since the grammar rejects any other order."""
    if not schemas or not isinstance(value, dict | list):
        return value
    schemas = _expand_schemas(schemas, root)
    if isinstance(value, list):
        item_schemas = [schema["items"] for schema in schemas if "items" in schema]
        return [_order_keys(item, item_schemas, root) for item in value]
    candidates = [schema["properties"] for schema in schemas if isinstance(schema.get("properties"), dict)]
    # A union's best match comes first.
    candidates.sort(key=lambda properties: len(value.keys() - properties.keys()))
    keys = dict.fromkeys(key for properties in (*candidates, value) for key in properties if key in value)
    return {
        key: _order_keys(value[key], [each[key] for each in candidates if key in each], root) for key in keys
    }


def _expand_schemas(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `schemas` with all that they reference or combine."""
    expanded: dict[int, dict[str, Any]] = {}
    pending = deque(schemas)
    while pending:
        if isinstance(schema := pending.popleft(), dict) and id(schema) not in expanded:
            expanded[id(schema)] = schema
            pending.append(resolve_ref(schema, root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += schema[keyword] if isinstance(schema.get(keyword), list) else ()
    return list(expanded.values())


def _read_json(text: str) -> Call:
    return Call(**json.loads(text))


def _chosen(request: ChatRequest, offered: dict[str, Callee]) -> tuple[str, dict[str, Callee]]:
    """Return `tool_choice` as a mode, and the tools that it allows."""
    choice = request.tool_choice or "auto"
    if isinstance(choice, str):
        mode, named = str(choice), request.tools or []
    elif isinstance(choice, AllowedChoice):
        mode, named = choice.allowed_tools.mode, choice.allowed_tools.tools
    else:
        mode, named = "required", [choice]
    names = [tool.callable.name for tool in named if tool.callable]
    if set(names) - offered.keys() or (mode == "required" and not names):
        raise invalid("tool_choice asks for a tool that tools lacks", "tool_choice")
    return mode, {name: offered[name] for name in names}


def _of_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    is_bare = parameters.keys() <= {"type", "properties", "required", "title"}
    return _NO_ARGUMENTS if is_bare and not parameters.get("properties") else parameters | {"type": "object"}

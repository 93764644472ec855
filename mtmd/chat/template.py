"""Running a model's Jinja chat template.

transformers' own renderer would add a second or two of imports to every run on llama.cpp.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtmd.errors import CheckpointError, Hint, PromptError, advised, brief
from mtmd.extras import require
from mtmd.generation.backends.interface import Tokenizer

_BUILT_IN = {
    "plain": "{% for message in messages %}{{ message.content }}{% endfor %}",  # for base models
    "chatml": (
        r"{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content }}"
        r"{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
}
_NAMES_BY_TOKEN = {
    "<end_of_utterance>": "smolvlm",
    "<|im_start|>": "chatml",
    "<start_of_turn>": "gemma",
    "<|start_header_id|>": "llama3",
    "[SYSTEM_PROMPT]": "mistral-v7-tekken",
    "[INST]": "mistral-v3",
    "</s>": "vicuna",  # LLaVA 1.5's
}


def stand_in_template(tokenizer: Tokenizer, *, is_chat_model: bool) -> str:
    """Name a template for a model that has none, by its special tokens."""
    names = (name for token, name in _NAMES_BY_TOKEN.items() if is_chat_model and token in tokenizer.special)
    name = next(names, "plain")
    remedy = Hint("{} chooses another", "chat_template")
    warnings.warn(advised(f"the model has no chat template, so it gets the {name} one", remedy), stacklevel=4)
    return name


def compiled(template: str) -> Callable[..., str]:
    """Return what renders a template, which is Jinja text or a name."""
    text = _BUILT_IN.get(name := template.strip(), template)
    if not name:
        raise CheckpointError("the chat template is empty")
    if "{{" not in text and "{%" not in text:
        purpose = f"the chat template {name!r:.40}, which is not Jinja text, chatml or plain,"
        require("llama_cpp", extra="llama", purpose=purpose, error=CheckpointError)
        from mtmd.generation.backends.llama_tokenizer import apply_builtin_template, list_builtin_templates

        if name not in (names := sorted({*_BUILT_IN, *list_builtin_templates()})):
            raise CheckpointError(
                f"the chat template {name!r:.40} is neither Jinja text nor a known name",
                Hint("give {} a file", "chat_template_file"),
                Hint("give {} one of " + ", ".join(names), "chat_template"),
            )
        return partial(apply_builtin_template, name)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
    try:
        return environment.from_string(text).render
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise CheckpointError(f"the chat template is damaged: {brief(error)}") from error


class Template:
    """A model's chat template, compiled."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._render = partial(compiled(tokenizer.template or "plain"), **tokenizer.template_variables)

    def render(
        self,
        messages: list[dict[str, Any]],
        thinking: bool | None = None,
        *,
        opens_turn: bool = True,
        tools: Sequence[Any] = (),
    ) -> str:
        more: dict[str, Any] = {"tools": list(tools)} if tools else {}
        if thinking is not None:  # the usual name, Kimi K2.5's and MiniMax-M3's
            mode = "enabled" if thinking else "disabled"
            more |= {"enable_thinking": thinking, "thinking": thinking, "thinking_mode": mode}
        messages = [  # as in transformers, since some templates read `message.thinking`
            message | {"thinking": message["reasoning_content"]}
            if "reasoning_content" in message
            else message
            for message in messages
        ]
        try:
            return self._render(messages=messages, add_generation_prompt=opens_turn, **more)
        except Exception as error:  # a template is a program, and can fail like one
            raise PromptError(f"the model's chat template refuses these messages: {brief(error)}") from error

    def attempt(
        self, messages: list[dict[str, Any]], *, opens_turn: bool = True, tools: Sequence[Any] = ()
    ) -> str:
        """Like `render`, to learn what a template can do: a refusal gives no text."""
        try:
            return self.render(messages, opens_turn=opens_turn, tools=tools)
        except PromptError:
            return ""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape HTML


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

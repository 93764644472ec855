"""The request of OpenAI's Responses API, and the chat request that it stands for."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from mtmd.server.refusals import invalid, not_offered
from mtmd.server.schema import MOST_PARTS, MOST_TOOLS, ChatRequest, OpenModel, Strict, accept_string

_STATE = "previous_response_id", "conversation", "prompt"
_TEXTS = "input_text", "output_text", "summary_text", "reasoning_text", "text"
_ALL_IN_INPUT = "it keeps no state, so send the whole conversation as input"


class Content(OpenModel):
    """input_text, output_text, refusal, input_image or input_file; or any part of a chat message."""

    type: str

    def as_part(self) -> dict[str, Any]:
        keys = self.others
        if "file_id" in keys:
            raise not_offered("file_id", "it stores no files, so send the file itself as a data URL")
        if self.type in _TEXTS:
            return {"type": "text", "text": keys.get("text")}
        if self.type in ("input_image", "input_video"):
            return keys | {"type": self.type.removeprefix("input_") + "_url"}
        if self.type == "input_file":
            is_linked = "file_url" in keys and "file_data" not in keys
            link = {"type": "image_url", "image_url": keys.get("file_url")}  # which takes any kind of file
            return keys | link if is_linked else {"type": "file", "file": keys}
        return keys | {"type": self.type}


_Contents = Annotated[
    list[Content],
    Field(max_length=MOST_PARTS, fail_fast=True),
    accept_string(lambda text: [{"type": "text", "text": text}], list[Content]),
]


class MessageItem(Strict):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Contents


class CallItem(Strict):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str = ""
    input: str = ""

    def as_call(self) -> dict[str, Any]:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return {
            "id": self.call_id,
            "type": "function",
            "function": {"name": self.name, "arguments": arguments},
        }


class OutputItem(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Contents


class ReasoningItem(Strict):
    type: Literal["reasoning"]
    content: _Contents | None = None
    summary: _Contents | None = None


def _typed(item: object) -> object:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise not_offered("item_reference", _ALL_IN_INPUT)
    return {"type": "message"} | item if isinstance(item, dict) else item


_Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class FlatTool(OpenModel):
    """A function or a custom tool, with its name, description, parameters, strict and format."""

    type: str
    strict: bool | None = None

    def as_tool(self) -> dict[str, Any]:
        if self.type not in ("function", "custom"):
            raise not_offered(f"the tool {self.type}", "it runs none itself, so offer functions")
        keys = self.others | {"strict": self.strict}
        if isinstance(form := keys.get("format"), dict) and form.get("type") == "grammar":
            keys["format"] = {"type": "grammar", "grammar": form}
        return {"type": self.type, self.type: keys}


_FlatTools = Annotated[list[FlatTool], Field(max_length=MOST_TOOLS, fail_fast=True)]


class FlatAllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: _FlatTools


class BackendOptions(Strict):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningOptions(Strict):
    effort: str | None = None


class ResponsesRequest(OpenModel):
    """The body of OpenAI's request for a response. A chat request's fields for sampling hold here too."""

    input: Annotated[
        list[_Item],
        Field(min_length=1, max_length=MOST_PARTS, fail_fast=True),
        accept_string(lambda text: [{"role": "user", "content": text}], list[_Item]),
    ]
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: _FlatTools | None = None
    tool_choice: (
        Annotated[
            Literal["none", "auto", "required"] | FlatAllowedTools | FlatTool,
            Field(union_mode="left_to_right"),
        ]
        | None
    ) = None
    text: BackendOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    truncation: Literal["disabled"] | None = None
    max_tool_calls: int | None = None
    """It limits only the tools that a server runs itself."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, given: Any) -> Any:
        for name in (*_STATE, "truncation", "n", "messages") if isinstance(given, dict) else ():
            if given.get(name) not in (None, 1, "disabled"):
                raise not_offered(name, _ALL_IN_INPUT if name in (*_STATE, "messages") else "")
        return given

    def as_chat(self) -> ChatRequest:
        text, choice = self.text or BackendOptions(), self.tool_choice
        tools = [tool.as_tool() for tool in self.tools or ()]
        if isinstance(choice, FlatAllowedTools):
            allowed = {"mode": choice.mode, "tools": [tool.as_tool() for tool in choice.tools]}
            chosen: object = {"type": "allowed_tools", "allowed_tools": allowed}
        else:
            chosen = choice.as_tool() if isinstance(choice, FlatTool) else choice
        fields = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": tools or None,
            "tool_choice": chosen,
            "response_format": text.format,
            "verbosity": text.verbosity,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": "message.output_text.logprobs" in (self.include or ()) or None,
        }
        given = self.others | {key: value for key, value in fields.items() if value is not None}
        try:
            return ChatRequest.model_validate_json(json.dumps(given))
        except ValidationError as error:  # its path is one in the chat request, which the client never sent
            first = error.errors(include_input=False)[0]
            top, *inner = (*map(str, first["loc"]),) or ("the body",)
            field = {"messages": "input", "response_format": "text"}.get(top, top)
            raise invalid(": ".join([field, *inner[-1:], first["msg"]]), field) from error

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's reasoning, words and calls are items of their own here, and one message there."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] * bool(
            self.instructions
        )
        for item in self.input:
            if isinstance(item, OutputItem):
                parts = [each.as_part() for each in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
                continue
            role, last = item.role if isinstance(item, MessageItem) else "assistant", (messages or [{}])[-1]
            is_spoken = last.get("content") and not isinstance(item, CallItem)
            if not role == last.get("role") == "assistant" or is_spoken:
                messages.append(last := {"role": role, "content": []})
            if isinstance(item, CallItem):
                last.setdefault("tool_calls", []).append(item.as_call())
            elif isinstance(item, ReasoningItem):
                texts = (str(each.others.get("text", "")) for each in item.content or item.summary or ())
                last["reasoning_content"] = last.get("reasoning_content", "") + "".join(texts)
            else:
                last["content"] = [each.as_part() for each in item.content]
        return messages

"""The part of OpenAI's chat request that is understood."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, Json, model_validator

from mtmd.chat.messages import PartOptions, get_reasoning
from mtmd.chat.options import ReplyOptions
from mtmd.generation.sequence import MAX_LOGPROBS, UNSET
from mtmd.input_warnings import InputWarning
from mtmd.server.refusals import invalid, not_offered

_REPLY_OPTIONS = {field.name for field in fields(ReplyOptions)}
MOST_PARTS, MOST_TOOLS, _MOST_CHOICES = 4096, 512, 16
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}
# The fields with which OpenAI, vLLM, SGLang and llama.cpp change a reply, and which this server lacks.
_NAMES_BY_IDLE_VALUE: list[tuple[object, str]] = [
    ("", "grammar guided_grammar guided_regex regex ebnf structural_tag chat_template lora_path"),
    ([], "functions guided_choice allowed_token_ids bad_words stop_token_ids documents logits_processors"),
    ([], "samplers lora stop_regex context_management"),
    ({}, "logit_bias guided_decoding media_io_kwargs vllm_xargs custom_params"),
    (0, "min_tokens mirostat dynatemp_range dry_multiplier xtc_probability n_probs n_keep n_indent"),
    (1, "best_of length_penalty typical_p tfs_z"),
    (-1, "top_n_sigma reasoning_budget"),
    (False, "use_beam_search ignore_eos include_stop_str_in_output no_stop_trim echo add_special_tokens"),
    (False, "background"),
    (True, "skip_special_tokens normalize"),
    (["text"], "modalities"),
    ("none", "function_call"),
    (None, "audio web_search_options truncate_prompt_tokens prompt_logprobs thinking_token_budget"),
]
_IDLE_VALUES = {name: value for value, names in _NAMES_BY_IDLE_VALUE for name in names.split()}
_MOST_NAMED = 16
_HARMLESS = (
    "model user safety_identifier metadata store service_tier prompt_cache_key prompt_cache_retention "
    "cache_prompt cache_salt id_slot timings_per_token priority request_id client_metadata"
)


def unknown_among(fields: Mapping[str, object] | None) -> list[InputWarning]:
    known = {*_IDLE_VALUES, *_HARMLESS.split()}
    names = [name for name, value in (fields or {}).items() if value is not None and name not in known]
    return [InputWarning(name, "this field is unknown, and was left out") for name in names[:_MOST_NAMED]]


def accept_string(expand: Callable[[str], object], expanded_type: Any) -> BeforeValidator:
    """Let a field of `expanded_type` take a string too, which `expand` converts."""
    return BeforeValidator(
        lambda given: expand(given) if isinstance(given, str) else given,
        json_schema_input_type=expanded_type | str,
    )


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class OpenModel(Strict):
    """Its other keys are kept, to be read or refused later."""

    model_config = ConfigDict(extra="allow")

    @property
    def others(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class Request(OpenModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_offered(cls, given: Any) -> Any:
        for name, idle in _IDLE_VALUES.items() if isinstance(given, dict) else ():
            if given.get(name) not in (None, idle):
                raise not_offered(name)
        return given


class _Closed(Strict):
    """Any other key would change the reply."""

    field: ClassVar[str]
    idle: ClassVar[bool | None] = None
    """A value that changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, given: Any) -> Any:
        known = [each.alias or name for name, each in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known and given[key] is not None and given[key] is not cls.idle:
                raise not_offered(f"{cls.field}.{key}", f"it takes {', '.join(known)}")
        return given


_Positive = Annotated[float, Field(gt=0, lt=1e18)]
_Pages = (
    Annotated[str, Field(max_length=1000)]
    | int
    | Annotated[list[int], Field(min_length=1, max_length=MOST_PARTS)]
)


class Link(OpenModel):
    url: str
    detail: str | None = None
    pages: _Pages | None = None


_Link = Annotated[Link, accept_string(lambda url: {"url": url}, Link)]


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImagePart(OpenModel):
    type: Literal["image_url"]
    image_url: _Link
    pages: _Pages | None = None


class VideoPart(OpenModel):
    type: Literal["video_url"]
    video_url: _Link


class Recording(Strict):
    data: str
    """Base64, or a data URL."""
    format: str | None = None
    """The bytes say that."""


class SoundPart(Strict):
    type: Literal["input_audio"]
    input_audio: Recording


class SoundLinkPart(Strict):
    type: Literal["audio_url"]
    audio_url: _Link


class EmbedsPart(Strict):
    type: Literal["image_embeds"]
    image_embeds: str


class File(OpenModel):
    file_data: str
    """Base64, a data URL, or a URL on an allowed host."""
    filename: str | None = None
    pages: _Pages | None = None

    @property
    def url(self) -> str:
        return self.file_data if ":" in self.file_data[:6] else f"data:;base64,{self.file_data}"


class FilePart(OpenModel):
    type: Literal["file"]
    file: File
    pages: _Pages | None = None


MediaPart = ImagePart | VideoPart | SoundPart | SoundLinkPart | EmbedsPart | FilePart


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part


def _custom_as_function(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(custom := call.get("custom"), dict):
        return call
    return call | {"function": custom | {"arguments": {"input": custom.get("input", "")}}}


Part = Annotated[
    TextPart | MediaPart,
    Field(discriminator="type"),
    BeforeValidator(_refusal_as_text),
]
_Call = Annotated[dict[str, Any], AfterValidator(_custom_as_function)]


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        Field(max_length=MOST_PARTS, fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=list[Part] | str | None),
    ] = []
    tool_calls: Annotated[list[_Call], Field(max_length=MOST_TOOLS)] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_media_beside_content(cls, given: Any) -> Any:
        for key in ("images", "image", "videos", "files", "audio") if isinstance(given, dict) else ():
            if given.get(key):
                raise not_offered(f"a message's {key}", "send each as a part of its content")
        return given

    @model_validator(mode="before")
    @classmethod
    def _resolve_reasoning_aliases(cls, message: Any) -> Any:
        return (
            message | {"reasoning_content": get_reasoning(message)} if isinstance(message, dict) else message
        )

    @model_validator(mode="after")
    def _has_something(self) -> Self:
        if "content" not in self.model_fields_set and not (
            self.tool_calls or self.refusal or self.reasoning_content
        ):
            raise ValueError("a message needs content or tool_calls")
        return self


class Named(Strict):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None


class Function(Named):
    strict: bool | None = None
    parameters: Annotated[dict[str, Any], BeforeValidator(lambda given: given or _NO_PARAMETERS)] = (
        _NO_PARAMETERS
    )


class InputGrammar(Strict):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Strict):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "grammar" and not self.grammar:
            raise ValueError("it needs grammar, with a syntax and a definition")
        return self


class Custom(Named):
    """A tool that takes one text."""

    format: InputFormat | None = None


class Tool(Strict):
    """Kinds that OpenAI itself would run, such as its web search, are left out with a warning."""

    type: str
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type in ("function", "custom") and not getattr(self, self.type):
            raise ValueError(f"a {self.type} tool needs the field {self.type}, with its name")
        return self

    @property
    def callable(self) -> Function | Custom | None:
        return self.function or self.custom


_Tools = Annotated[list[Tool], Field(max_length=MOST_TOOLS, fail_fast=True)]


class NamedChoice(Tool):
    type: Literal["function", "custom"]


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: _Tools


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Strict):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    """llama.cpp's form."""

    @property
    def wanted(self) -> dict[str, Any] | None:
        schema = self.json_schema.content if self.json_schema else self.bare_schema
        if schema is None and self.type == "json_schema":
            raise invalid("response_format needs json_schema.schema", "response_format")
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[
        list[TextPart],
        Field(max_length=MOST_PARTS, fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=list[TextPart] | str),
    ]


class StreamOptions(Strict):
    include_usage: bool | None = None


class TemplateOptions(OpenModel):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class ProcessorOptions(_Closed):
    """vLLM's defaults for the parts. The pixels are a picture's, or those of a video's frame."""

    field = "mm_processor_kwargs"
    min_pixels: _Positive | None = None
    max_pixels: _Positive | None = None
    fps: _Positive | None = None

    def under(self, own: PartOptions) -> PartOptions:
        return replace(own, **{name: getattr(own, name) or value for name, value in self})


class StructuredOutputs(_Closed):
    field, idle = "structured_outputs", False
    content: Json[dict[str, Any]] | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None

    @property
    def wanted(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.content is None and self.json_object else self.content


_Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=16),
    accept_string(lambda stop: [stop], list[str]),
]


class ChatRequest(Request):
    """The body of OpenAI's chat completion request."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_PARTS, fail_fast=True)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] | None = None
    n_predict: Annotated[int, Field(ge=UNSET)] | None = None
    max_tokens: Annotated[int, Field(ge=UNSET)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=UNSET)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    repetition_penalty: float | None = None
    """vLLM's name, for a penalty that has no window."""
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    tools: _Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    json_schema: Json[dict[str, Any]] | dict[str, Any] | None = None
    guided_json: Json[dict[str, Any]] | dict[str, Any] | None = None
    structured_outputs: StructuredOutputs | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    prediction: Prediction | None = None
    stop: _Stops | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: TemplateOptions | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    image_max_tokens: Annotated[int, Field(ge=1)] | None = None

    def schema_of_reply(self) -> dict[str, Any] | None:
        wrapped = (each.wanted for each in (self.response_format, self.structured_outputs) if each)
        schemas = [schema for schema in (*wrapped, self.json_schema, self.guided_json) if schema is not None]
        if any(schema != schemas[0] for schema in schemas):
            raise invalid("send only one of response_format, structured_outputs, json_schema and guided_json")
        return schemas[0] if schemas else None

    def reply_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return `ReplyOptions`' arguments. The least of all limits on new tokens holds."""
        limits = self.max_tokens, self.max_completion_tokens, self.n_predict, defaults.get("max_new_tokens")
        switches = self.chat_template_kwargs or TemplateOptions()
        thinking = switches.thinking if switches.enable_thinking is None else switches.enable_thinking
        if thinking is None and self.reasoning_effort:
            thinking = self.reasoning_effort != "none"
        own = self.model_dump(include=_REPLY_OPTIONS, exclude={"json_schema", *(self.model_extra or ())}) | {
            "max_new_tokens": min((limit for limit in limits if limit not in (None, UNSET)), default=None),
            "thinking": thinking,
            "prediction": "".join(part.text for part in self.prediction.content) if self.prediction else None,
            "logprobs": (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None,
        }
        if self.repetition_penalty is not None and self.repeat_penalty is None:
            own |= {"repeat_penalty": self.repetition_penalty, "repeat_last_n": self.repeat_last_n or UNSET}
        return {**defaults, **{name: value for name, value in own.items() if value is not None}}


class EmbeddingsQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    page: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    pool: Literal["mean"] | None = None

"""From a client's request to a reply that is ready to run."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from mtmd.chat.fitting import ContextError
from mtmd.chat.messages import conversation
from mtmd.chat.options import ReplyOptions
from mtmd.chat.prompt import Ending
from mtmd.chat.reply import Stream
from mtmd.errors import PromptError
from mtmd.generation.structured.grammar import Grammar
from mtmd.input_warnings import InputWarning
from mtmd.server.media import MediaReader
from mtmd.server.refusals import not_offered
from mtmd.server.schema import ChatRequest, TextPart, unknown_among
from mtmd.server.service import Service
from mtmd.server.tools import Calling, plan_calls
from mtmd.types import MediaKey

_CHARACTERS_A_TOKEN = 32  # far above any real text's, to refuse a huge one without tokenizing it


@dataclass(frozen=True, kw_only=True)
class TurnOptions(ReplyOptions):
    """A reply's options, with the two that only the server offers."""

    compiled_grammar: Grammar | None = None
    add_generation_prompt: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.continue_final_message and self.add_generation_prompt:
            raise PromptError("continue_final_message and add_generation_prompt cannot both be true")

    @property
    def ending(self) -> Ending:
        is_closed = self.add_generation_prompt is False and not self.continue_final_message
        return "closed turn" if is_closed else super().ending


class Turn(NamedTuple):
    """A request's reply, ready to run."""

    stream: Stream
    calling: Calling
    options: TurnOptions
    start: Callable[[TurnOptions], Stream]
    """Starts another reply to the same prompt."""
    encode: Callable[[], Awaitable[None]]
    """Runs the tower, which must be done first."""
    progress: Callable[[], float]
    losses: list[InputWarning]


async def start_turn(service: Service, request: ChatRequest, body_bytes: int) -> Turn:
    """Check a request and build its prompt, so that nothing is encoded for one that is refused."""
    responder = service.responder
    calling, options = await service.check(partial(_options, service, request))
    reader = MediaReader(service, request.image_max_tokens, body_bytes, defaults=request.mm_processor_kwargs)
    messages = [
        dict(message) | {"content": [each for part in message.content for each in await reader.parts(part)]}
        for message in request.messages
    ]
    keys, values = [media.key for media in reader.media], dict[MediaKey, Tensor]()
    built = await service.read(
        lambda: responder.build_prompt(conversation(messages, ()), keys, options, calling.shown)
    )
    start = partial(responder.start_reply, built, embeddings=lambda: values, use_chunked_prefill=True)
    stream = await service.check(partial(start, options))

    async def encode() -> None:
        values.update(await reader.encode())

    return Turn(
        stream, calling, options, start, encode, reader.progress, reader.losses + _left_out(request, calling)
    )


def _left_out(request: ChatRequest, calling: Calling) -> list[InputWarning]:
    losses = unknown_among(request.model_extra)
    if request.verbosity in ("low", "high"):
        losses.append(InputWarning("verbosity", "this model has no such setting, so it was ignored"))
    hosted = [tool.type for tool in request.tools or () if not tool.callable]
    losses += [InputWarning(kind, "this server runs no tools itself, so it was left out") for kind in hosted]
    if len(hosted) < len(request.tools or ()) and not calling.tools and request.tool_choice != "none":
        losses.append(InputWarning("tools", "this model's chat template takes none, so they were left out"))
    return losses


def _options(service: Service, request: ChatRequest) -> tuple[Calling, TurnOptions]:
    template = service.responder.backend.tokenizer.template or ""
    for name in (request.chat_template_kwargs and request.chat_template_kwargs.model_extra) or ():
        if name.isidentifier() and re.search(rf"\b{name}\b", template):  # any other changes nothing
            raise not_offered(f"chat_template_kwargs.{name}")
    calling, grammar = plan_calls(request, service.responder.call_format if request.tools else None)
    given = request.reply_options(service.settings.reply)
    options = TurnOptions(
        **given, compiled_grammar=grammar, add_generation_prompt=request.add_generation_prompt
    )
    parts = [part for message in request.messages for part in message.content]
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    texts += map(str, calling.shown)
    texts += (
        str(x)
        for m in request.messages
        for x in (m.tool_calls, m.tool_call_id, m.name, m.reasoning_content, m.refusal)
        if x
    )
    context = service.responder.backend.context
    if (length := sum(map(len, texts))) > _CHARACTERS_A_TOKEN * context:
        raise ContextError(f"the prompt has {length} characters, and the context holds {context} tokens")
    return calling, options

"""Running a turn: a reply's text as it comes, and then its calls. Both of OpenAI's forms use this."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from mtmd.chat.reply import Logprob, Reply
from mtmd.generation.sequence import UNSET
from mtmd.server.openapi import EVENTS
from mtmd.server.prompting import Turn
from mtmd.server.service import Service

_PROGRESS_SECONDS = 0.25


class Piece(NamedTuple):
    """What a reply has gained."""

    reasoning: str
    words: str
    logprobs: tuple[Logprob, ...]


class Outcome(NamedTuple):
    reply: Reply
    words: str
    calls: list[dict[str, Any]]
    """In the form of a chat completion."""
    unsent_logprobs: tuple[Logprob, ...]


class Events(StreamingResponse):
    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        self._events = events
        super().__init__(events, media_type=EVENTS, headers={"Cache-Control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the events, and close them however it ends, which frees the reply's place."""
        async with aclosing(self._events):
            await self.stream_response(send)


def format_event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def tower_progress(turn: Turn) -> AsyncGenerator[float, None]:
    """Encode a turn's media, and meanwhile yield the share that is done. The last is 1."""
    work = asyncio.ensure_future(turn.encode())
    try:
        while not (await asyncio.wait([work], timeout=_PROGRESS_SECONDS))[0]:
            yield min(turn.progress(), 0.99)
        await work
        yield 1.0
    finally:
        work.cancel()


async def run(service: Service, turn: Turn, choice: int = 0) -> AsyncGenerator[Piece | Outcome, None]:
    """Yield a reply's pieces, and last its outcome. Each choice has its own seed."""
    seed, sent = turn.options.seed, Counter[str]()
    options = turn.options if seed in (None, UNSET) else replace(turn.options, seed=(seed or 0) + choice)
    stream = await service.check(partial(turn.start, options)) if choice else turn.stream

    def new(name: str, so_far: Any) -> Any:
        start, sent[name] = sent[name], max(sent[name], len(so_far))
        return so_far[start:]

    def gained(reply: Reply, words: str) -> list[Piece]:
        texts = new("reasoning", reply.reasoning), new("words", words)
        return [Piece(*texts, new("logprobs", reply.logprobs))] if any(texts) else []

    async with aclosing(service.generate(stream)) as steps:
        async for _ in steps:
            for piece in gained(reply := stream.reply, turn.calling.words_so_far(reply.text)):
                yield piece
    reply, words, calls = await _divided(service, turn, stream.reply)
    for piece in gained(reply, words):
        yield piece
    yield Outcome(reply, words, calls, new("logprobs", reply.logprobs))


def written_logprobs(logprobs: tuple[Logprob, ...]) -> list[dict[str, Any]]:
    def written(each: Logprob) -> dict[str, Any]:
        return {
            "token": each.token.decode(errors="replace"),
            "logprob": each.logprob,
            "bytes": list(each.token),
        }

    return [written(each) | {"top_logprobs": list(map(written, each.top))} for each in logprobs]


async def _divided(service: Service, turn: Turn, reply: Reply) -> tuple[Reply, str, list[dict[str, Any]]]:
    """Return an ended reply with its words and calls.

    A model writes calls best in its own form, which no schema can hold. So a strict tool's call is checked
    afterwards, and written again under the schema from its first fault on.
    """
    calling = turn.calling
    words, calls = calling.divide(reply)
    for number, call in enumerate(calls):
        if grammar := await service.check(
            partial(calling.mending, call, service.responder.backend.tokenizer)
        ):
            if (left := turn.options.limit - reply.completion_tokens) < 1:
                return replace(reply, finish_reason="length"), reply.text, []
            options = replace(
                turn.options, compiled_grammar=grammar, max_new_tokens=left, continue_final_message=False
            )
            stream = await service.check(partial(turn.start, options))
            async with aclosing(service.generate(stream)) as steps:
                async for _ in steps:
                    pass
            again = stream.reply
            reply = replace(reply, completion_tokens=reply.completion_tokens + again.completion_tokens)
            if again.finish_reason != "stop":
                return replace(reply, finish_reason="length"), reply.text, []
            calls[number] = calling.tools[call.name].read(again.text)
    return reply, words, [calling.written(number, call) for number, call in enumerate(calls)]

"""A reply as OpenAI's response. The whole object is the last of the stream's events."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from starlette.responses import JSONResponse, Response

from mtmd.chat.reply import get_cached_tokens
from mtmd.server.prompting import Turn
from mtmd.server.refusals import build_warnings_field, refusal_for
from mtmd.server.replies import Events, Outcome, format_event, run, written_logprobs
from mtmd.server.responses_schema import ResponsesRequest
from mtmd.server.service import Service

Event = tuple[str, dict[str, Any]]
_ECHOED = {"instructions", "max_output_tokens", "tools", "tool_choice", "text", "reasoning", "metadata"}
_TEXT_KINDS = {"reasoning": "reasoning_text", "message": "output_text"}


async def respond(service: Service, request: ResponsesRequest, turn: Turn) -> Response:
    await turn.encode()
    writer = _Writer(service, request, turn)
    if request.stream:
        return Events(_streamed(writer))
    async with aclosing(writer.events()) as events:
        async for _ in events:
            pass
    return JSONResponse(writer.response)


async def _streamed(writer: "_Writer") -> AsyncGenerator[str, None]:
    numbers = count()

    def written(kind: str, content: dict[str, Any]) -> str:
        event = {"type": kind, "sequence_number": next(numbers)} | content
        return f"event: {kind}\n{format_event(event)}"

    try:
        async with aclosing(writer.events()) as events:
            async for kind, content in events:
                yield written(f"response.{kind}", content)
    except Exception as error:  # the status has been sent, so the error must be an event
        body = refusal_for(error).body()
        yield written("error", body | {key: body["error"][key] for key in ("code", "message", "param")})


class _Writer:
    """Builds the response item by item, with an event for each step."""

    def __init__(self, service: Service, request: ResponsesRequest, turn: Turn) -> None:
        self._service, self._turn, self._items = service, turn, list[dict[str, Any]]()
        self.response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "store": False,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": request.others.get("parallel_tool_calls", True),
            "temperature": turn.options.temperature,
            "top_p": turn.options.top_p,
            **request.model_dump(include=_ECHOED, exclude_none=True),
            **build_warnings_field(turn.losses),
        }

    async def events(self) -> AsyncGenerator[Event, None]:
        for kind in ("created", "in_progress"):
            yield kind, {"response": self.response}
        async with aclosing(run(self._service, self._turn)) as steps:
            async for step in steps:
                if isinstance(step, Outcome):
                    for event in self._ending(step):
                        yield event
                    continue
                for kind, text in (("reasoning", step.reasoning), ("message", step.words)):
                    for event in self._text(kind, text, written_logprobs(step.logprobs)) if text else ():
                        yield event

    def _text(self, kind: str, text: str, logprobs: list[dict[str, Any]]) -> Iterator[Event]:
        if not self._items or self._items[-1]["type"] != kind:
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._opened({"type": kind, "content": [], **own})
            extras: dict[str, Any] = {"annotations": [], "logprobs": []} if kind == "message" else {}
            self._items[-1]["content"].append({"type": _TEXT_KINDS[kind], "text": "", **extras})
            yield "content_part.added", self._place(content_index=0, part=self._items[-1]["content"][0])
        [part] = self._items[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield f"{part['type']}.delta", self._place(content_index=0, delta=text, logprobs=logprobs)

    def _ending(self, outcome: Outcome) -> Iterator[Event]:
        reply, status = outcome.reply, "completed" if outcome.reply.finish_reason == "stop" else "incomplete"
        if not outcome.calls and not outcome.words:
            yield from self._text("message", "", [])
        for call in outcome.calls:
            is_custom, keys = call["type"] == "custom", call[call["type"]]
            kind, key = ("custom_tool_call", "input") if is_custom else ("function_call", "arguments")
            yield from self._opened({"type": kind, "call_id": call["id"], "name": keys["name"], key: ""})
            self._items[-1][key] = keys[key]
            yield f"{kind}_{key}.delta", self._place(delta=keys[key])
            yield f"{kind}_{key}.done", self._place(**keys)
        yield from self._closed(status)
        thought = self._service.responder.backend.tokenizer.tokenize(reply.reasoning, special=False)
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": get_cached_tokens(self._turn.stream),
                "cache_write_tokens": 0,
            },
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(thought), reply.completion_tokens)},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        cause = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response |= {"status": status, "incomplete_details": cause, "usage": usage}
        yield status, {"response": self.response}

    def _opened(self, item: dict[str, Any]) -> Iterator[Event]:
        yield from self._closed("completed")
        self._items.append({"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"} | item)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _closed(self, status: str) -> Iterator[Event]:
        for item in self._items[-1:]:
            for part in item.get("content", ()):
                done = self._place(content_index=0, text=part["text"], logprobs=part.get("logprobs", []))
                yield f"{part['type']}.done", done
                yield "content_part.done", self._place(content_index=0, part=part)
            item["status"] = status
            yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _place(self, **more: Any) -> dict[str, Any]:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1} | more

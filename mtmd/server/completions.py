"""Replies as OpenAI's chat completion: one object, or a stream of chunks."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response

from mtmd.chat.reply import Logprob
from mtmd.server.prompting import Turn
from mtmd.server.refusals import build_warnings_field, refusal_for
from mtmd.server.replies import Events, Outcome, format_event, run, tower_progress, written_logprobs
from mtmd.server.schema import ChatRequest
from mtmd.server.service import Service


async def complete(service: Service, request: ChatRequest, turn: Turn) -> Response:
    """Choices run in turn, so that each finds the prompt in the KV cache."""
    if not (request.stream and request.return_progress):
        await turn.encode()
    if request.stream:
        return Events(_chunks(service, request, turn))
    outcomes = [await _run_choice(service, turn, choice) for choice in range(request.n or 1)]
    body = {"choices": [_choice(*each) for each in enumerate(outcomes)], "usage": _usage(outcomes)}
    return JSONResponse(_head(service, "chat.completion") | body | build_warnings_field(turn.losses))


async def _run_choice(service: Service, turn: Turn, choice: int) -> Outcome:
    async with aclosing(run(service, turn, choice)) as steps:
        [outcome] = [step async for step in steps if isinstance(step, Outcome)]
    return outcome


def _choice(index: int, outcome: Outcome) -> dict[str, Any]:
    reply, words, calls, _ = outcome
    message: dict[str, Any] = {"role": "assistant", "content": words}
    message |= {"content": words or None, "tool_calls": calls} if calls else {}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    ending = {"logprobs": _logprobs(reply.logprobs), "finish_reason": _finish_reason(outcome)}
    return {"index": index, "message": message} | ending


async def _chunks(service: Service, request: ChatRequest, turn: Turn) -> AsyncGenerator[str, None]:
    """Words come as they are made, and each call whole, at the end."""
    head, outcomes = _head(service, "chat.completion.chunk"), list[Outcome]()

    def chunk(
        delta: object, logprobs: tuple[Logprob, ...] = (), reason: str | None = None, **more: Any
    ) -> str:
        choice = {
            "index": len(outcomes),
            "delta": delta,
            "logprobs": _logprobs(logprobs),
            "finish_reason": reason,
        }
        return format_event(head | {"choices": [choice]} | more)

    try:
        if request.return_progress:
            async with aclosing(tower_progress(turn)) as shares:
                async for share in shares:
                    yield format_event(head | {"choices": [], "tower_progress": round(share, 3)})
        for choice in range(request.n or 1):
            yield chunk(
                {"role": "assistant", "content": ""}, **build_warnings_field(() if choice else turn.losses)
            )
            async with aclosing(run(service, turn, choice)) as steps:
                async for step in steps:
                    if isinstance(step, Outcome):
                        for number, call in enumerate(step.calls):
                            yield chunk({"tool_calls": [{"index": number} | call]})
                        yield chunk({}, step.unsent_logprobs, _finish_reason(step))
                        outcomes.append(step)
                    else:
                        texts = {"reasoning_content": step.reasoning, "content": step.words}
                        yield chunk({key: text for key, text in texts.items() if text}, step.logprobs)
    except Exception as error:  # the status has been sent, so the error must be an event
        yield format_event(refusal_for(error).body())
        return
    if request.stream_options and request.stream_options.include_usage:
        yield format_event(head | {"choices": [], "usage": _usage(outcomes)})
    yield "data: [DONE]\n\n"


def _head(service: Service, kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": service.name,
    }


def _finish_reason(outcome: Outcome) -> str:
    reason = outcome.reply.finish_reason
    return "tool_calls" if outcome.calls and reason == "stop" else reason


def _logprobs(logprobs: tuple[Logprob, ...]) -> dict[str, Any] | None:
    return {"content": written_logprobs(logprobs)} if logprobs else None


def _usage(outcomes: Sequence[Outcome]) -> dict[str, int]:
    prompt, made = outcomes[0].reply.prompt_tokens, sum(each.reply.completion_tokens for each in outcomes)
    return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}

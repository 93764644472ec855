"""Errors in OpenAI's form."""

import json
import logging
from collections.abc import Iterable
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.responses import JSONResponse

from mtmd.chat.fitting import ContextError
from mtmd.errors import Error, MediaError, PromptError, Terms
from mtmd.input_warnings import InputWarning

_logger = logging.getLogger("mtmd.server")
FIELDS: Terms = {
    "audio": "an input_audio part",
    "file": "a chat's file part",
    "format": "a PNG or a JPEG",
    "image_max_tokens": "image_max_tokens",
    "video": "a video_url part",
}
IMAGE_EMBEDDINGS_TERMS: Terms = {
    "file": "separate requests, each with ?page=N",
    "format": FIELDS["format"],
    "image_max_tokens": "?max_tokens=N",
}


class Refusal(Exception):
    """An error with its HTTP status, OpenAI's code, and the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:1000].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, "invalid_request", message, param)


def not_offered(name: str, advice: str = "") -> Refusal:
    message = f"this server does not offer {name}{advice and '; '}{advice}"
    return Refusal(400, "unsupported_parameter", message, name[:200])


def build_warnings_field(losses: Iterable[InputWarning], terms: Terms = FIELDS) -> dict[str, Any]:
    """Return an answer's `warnings`, if it has any."""
    texts = dict.fromkeys(loss.worded(terms)[:1000].encode(errors="replace").decode() for loss in losses)
    return {"warnings": list(texts)} if texts else {}


def build_warning_headers(losses: Iterable[InputWarning], terms: Terms = FIELDS) -> dict[str, str]:
    """Return `X-Warnings`, for a response whose body is not JSON."""
    return {f"x-{key}": json.dumps(texts) for key, texts in build_warnings_field(losses, terms).items()}


EXPECTED = Refusal, Error, ValidationError, RequestValidationError


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MediaError | PromptError):
        message = error.worded(FIELDS)
        if isinstance(error, ContextError):
            return Refusal(400, "context_length_exceeded", message, "messages")
        return Refusal(400, "invalid_media" if isinstance(error, MediaError) else "invalid_prompt", message)
    if isinstance(error, ValidationError | RequestValidationError):
        errors = error.errors(include_input=False) if isinstance(error, ValidationError) else error.errors()
        first = errors[0]
        param = ".".join(map(str, first["loc"]))[:200] or None
        return invalid(f"{param or 'the body'}: {first['msg']}", param)
    _logger.error("a request failed", exc_info=error)
    return Refusal(500, "internal_error", "the server failed; its log has the cause")

"""`/openapi.json`. The routes parse their own bodies, off the event loop, so FastAPI must be told of them."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel

JSON, EVENTS, BINARY = "application/json", "text/event-stream", "application/octet-stream"
FORM = "multipart/form-data"
_SCHEMAS = "#/components/schemas/"
_TEXT, _BYTES = {"type": "string"}, {"schema": {"type": "string", "format": "binary"}}
_ERROR_KEYS = {"message": _TEXT, "type": _TEXT, "code": _TEXT, "param": {"type": ["string", "null"]}}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _ERROR_KEYS}}}


def described(gives: str, *kinds: str, takes: type | None = None, sent_as: str = JSON) -> dict[str, Any]:
    """Return a route's keyword arguments, from what it gives, in which media types, and what it takes."""
    forms = {kind: {"schema": {"type": "object"}} if kind == JSON else _BYTES for kind in kinds or [JSON]}
    refusal = {"description": "A refusal", "content": {JSON: {"schema": {"$ref": f"{_SCHEMAS}Error"}}}}
    return {
        "description": gives,
        "responses": {200: {"description": gives, "content": forms}, "default": refusal},
        "openapi_extra": takes and _body(takes, sent_as),
        "response_class": Response,
        "response_model": None,
    }


def _body(takes: type, sent_as: str) -> dict[str, Any]:
    content = (
        {BINARY: _BYTES} if takes is bytes else {sent_as: {"schema": {"$ref": _SCHEMAS + takes.__name__}}}
    )
    return {"requestBody": {"required": True, "content": content}}


def document(app: FastAPI, *bodies: type[BaseModel]) -> dict[str, Any]:
    schemas: dict[str, Any] = {"Error": _ERROR}
    for model in bodies:
        schema = model.model_json_schema(ref_template=f"{_SCHEMAS}{{model}}")
        schemas |= schema.pop("$defs", {}) | {model.__name__: schema}
    components = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return app.openapi() | {"components": components, "security": [{}, {"key": []}]}

"""The routes."""

import time
from functools import partial
from importlib.metadata import version
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from mtmd.chat.messages import PartOptions
from mtmd.embedding import Embedding
from mtmd.errors import MediaError
from mtmd.media.pages import pages
from mtmd.media.source import named
from mtmd.server.browsing import PAGE_FILES, add_page
from mtmd.server.completions import complete
from mtmd.server.embeddings import EmbeddingsRequest, embeddings
from mtmd.server.gate import AdmissionMiddleware
from mtmd.server.library import SearchRequest, SearchService
from mtmd.server.media import MediaReader
from mtmd.server.openapi import BINARY, EVENTS, FORM, JSON, described, document
from mtmd.server.prompting import start_turn
from mtmd.server.refusals import (
    EXPECTED,
    IMAGE_EMBEDDINGS_TERMS,
    Refusal,
    build_warning_headers,
    invalid,
    refusal_for,
)
from mtmd.server.responses import respond
from mtmd.server.responses_schema import ResponsesRequest
from mtmd.server.schema import ChatRequest, EmbeddingsQuery
from mtmd.server.service import Service
from mtmd.server.tools import resolve_strict_defaults
from mtmd.server.transcriptions import TranscriptionForm, transcribe


def make_app(service: Service, library: SearchService | None = None) -> ASGIApp:
    # FastAPI's own pages would have a browser load scripts from other hosts.
    app, started = FastAPI(title="mtmd", version=version("mtmd"), openapi_url=None), int(time.time())

    @app.head("/health", include_in_schema=False)
    @app.get("/health", **described("Whether the models have loaded"))
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", **described("Prometheus metrics", "text/plain"))
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", **described("This description"))
    async def description() -> Response:
        return JSONResponse(
            document(app, ChatRequest, ResponsesRequest, EmbeddingsRequest, SearchRequest, TranscriptionForm)
        )

    about = {"object": "model", "created": started, "owned_by": "mtmd"}

    @app.get("/v1/models", **described("The loaded models, as OpenAI lists them"))
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name} | about for name in service.names]})

    @app.get("/v1/models/{id:path}", **described("One of the loaded models"))
    async def model(id: str) -> Response:
        if id not in service.names:
            raise Refusal(404, "model_not_found", f"this server has {' and '.join(service.names)}", "model")
        return JSONResponse({"id": id} | about)

    @app.post(
        "/v1/chat/completions", **described("OpenAI's chat completion", JSON, EVENTS, takes=ChatRequest)
    )
    async def chat_completions(http: Request) -> Response:
        body = await http.body()
        request = await service.read(ChatRequest.model_validate_json, body)
        return await complete(service, request, await start_turn(service, request, len(body)))

    @app.post("/v1/responses", **described("OpenAI's response", JSON, EVENTS, takes=ResponsesRequest))
    async def responses(http: Request) -> Response:
        body = await http.body()
        request = await service.read(ResponsesRequest.model_validate_json, body)
        chat_request = await service.read(request.as_chat)
        await service.check(partial(resolve_strict_defaults, request, chat_request))
        turn = await start_turn(service, chat_request, len(body))
        return await respond(service, request, turn)

    @app.post("/v1/embeddings", **described("OpenAI's list of unit vectors", takes=EmbeddingsRequest))
    async def unit_vectors(http: Request) -> Response:
        body = await http.body()
        request = await service.read(EmbeddingsRequest.model_validate_json, body)
        return await service.read(JSONResponse, await embeddings(service, request, len(body)))

    of_speech = described("OpenAI's transcription", JSON, "text/plain", takes=TranscriptionForm, sent_as=FORM)

    @app.post("/v1/audio/transcriptions", **of_speech)
    async def transcriptions(http: Request) -> Response:
        return await transcribe(service, http)

    of_a_file = described("A picture's or a video's tokens, as safetensors", BINARY, takes=bytes)

    @app.post("/v1/image_embeddings", **of_a_file)
    async def image_embeddings(http: Request, query: Annotated[EmbeddingsQuery, Query()]) -> Response:
        reader = MediaReader(service, query.max_tokens, len(body := await http.body()))
        try:
            select_page = partial(pages, named(body, "the body"), select=query.page)
            source = (await service.decode(select_page))[0] if query.page else body
            item = await reader.add(source, "the body", PartOptions())
        except MediaError as error:  # the default terms name parts of a chat request
            raise Refusal(400, "invalid_media", error.worded(IMAGE_EMBEDDINGS_TERMS)) from error
        values, pipeline = await reader.encode(), service.tower.cache.pipeline
        embedding = Embedding(values[item.key], item.key.layout, pipeline.name, lineage=pipeline.lineage)
        content = await service.read(lambda: embedding.pooled(query.pool).to_bytes(dtype=query.dtype))
        headers = build_warning_headers(item.losses, IMAGE_EMBEDDINGS_TERMS)
        return Response(content, headers=headers, media_type=BINARY)

    add_page(app, service, library)
    routes = {
        r.path_format: min(r.methods or ())
        for r in app.routes
        if isinstance(r, APIRoute) and r.include_in_schema
    }

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 400:  # a form that cannot be parsed
            error = invalid(error.detail)
        elif isinstance(error, HTTPException):
            known = ", ".join(f"{method} {path}" for path, method in routes.items() if path not in PAGE_FILES)
            error = Refusal(error.status_code, "unknown_route", f"{error.detail}; the routes are {known}")
        return refusal_for(error).response()

    for kind in (*EXPECTED, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(AdmissionMiddleware, routes, service)
    # Outside the gate: a browser's preflight has no key, and a page must see refusals.
    if service.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.settings.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After", "X-Warnings"),
        )
    return app

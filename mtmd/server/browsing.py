"""The routes for people: the page, what it may show, and an index's hits and files."""

import asyncio
import io
from contextlib import suppress
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from starlette.responses import FileResponse, JSONResponse

from mtmd.errors import MediaError
from mtmd.media.decoding import NO_LIMIT, open_picture
from mtmd.media.failures import explaining
from mtmd.media.reader import is_animation
from mtmd.media.sniff import sniff
from mtmd.media.source import data_url_bytes
from mtmd.server.library import SearchRequest, SearchService
from mtmd.server.openapi import BINARY, described
from mtmd.server.refusals import Refusal
from mtmd.server.service import Service

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "common", "ask", "search")},
}
_PRIVATE = {"Cache-Control": "private, max-age=60", "Vary": "Authorization"}


def add_page(app: FastAPI, service: Service, served: SearchService | None) -> None:
    for path, (name, kind) in PAGE_FILES.items():
        _add_file(app, path, files("mtmd.server").joinpath("page", name).read_bytes(), kind)

    def library() -> SearchService:
        if served is None:
            raise Refusal(404, "index_not_found", "this server has no index; ask its operator for --index")
        return served

    @app.get("/v1/abilities", **described("What the loaded models can do"))
    async def abilities() -> Response:
        search = None
        if served is not None:
            search = {"items": await asyncio.to_thread(len, served), "text": served.reads_text}
        limit = service.settings.max_body_bytes
        return JSONResponse({"chat": _chat_abilities(service), "search": search, "max_body_bytes": limit})

    @app.post("/v1/search", **described("The index's best hits, as `hits`", takes=SearchRequest))
    async def search(http: Request) -> Response:
        request = await service.read(SearchRequest.model_validate_json, await http.body())
        is_stream = request.image is not None and await service.read(_is_stream, request.image)
        run = service.decode_stream if is_stream else service.compute
        vector = await run(partial(library().vector, request)) if request.like is None else None
        return JSONResponse({"hits": await asyncio.to_thread(library().hits, request, vector)})

    @app.get("/v1/items/{id}/picture", **described("A hit's picture, page or frame", "image/jpeg"))
    async def picture(
        id: str,
        side: Annotated[int, Query(ge=1, le=2048)] = 320,
        seconds: Annotated[float | None, Query(ge=0, le=1e9)] = None,
    ) -> Response:
        return Response(await library().picture(id, side, seconds), headers=_PRIVATE, media_type="image/jpeg")

    @app.get("/v1/items/{id}/video", **described("A hit's video file, or a range of it", BINARY))
    async def video(id: str) -> Response:
        path = await asyncio.to_thread(library().video, id)
        return FileResponse(path, headers=_PRIVATE, media_type=BINARY)


def _is_stream(data_url: str) -> bool:
    """Whether it holds audio, video or an animation. The search itself reports an invalid file."""
    with suppress(MediaError), explaining("the picture"):
        kind = sniff(file := io.BytesIO(data_url_bytes(data_url)), "")
        if kind == "other":
            return is_animation(open_picture(file, kind, NO_LIMIT))
        return kind in ("audio", "video")
    return False


def _add_file(app: FastAPI, path: str, content: bytes, kind: str) -> None:
    @app.get(path, **described("The page" if path == "/" else "A part of the page", kind))
    async def page() -> Response:
        return Response(content, headers={"Cache-Control": "no-cache"}, media_type=kind)


def _chat_abilities(service: Service) -> dict[str, Any] | None:
    if not service.can_chat:
        return None
    sees = (cache := service.tower.cache).has_tower and not cache.pipeline.runner.config.is_for_sound
    takes_video = sees and cache.pipeline.runner.config.preprocessing.video is not None
    kinds = {
        "picture": sees,
        "pdf": sees and find_spec("pypdfium2"),
        "video": takes_video and find_spec("av"),
        "sound": service.hearing and service.hearing.takes_sound and find_spec("av"),
    }
    return {"model": service.name, "takes": [kind for kind, is_taken in kinds.items() if is_taken]}

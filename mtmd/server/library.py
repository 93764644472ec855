"""The index behind the page: its hits, and their files by id alone."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import xxhash
from pydantic import ConfigDict, Field, model_validator
from torch import Tensor

from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import MediaError
from mtmd.files import as_utf8, change_stamp, exists
from mtmd.index import slots
from mtmd.index.hits import Hit, IndexSearcher
from mtmd.index.index import Index
from mtmd.index.places import path_in
from mtmd.index.searching import Searcher
from mtmd.jobs.journal.inputs import FileVersion
from mtmd.media.audio import Audio
from mtmd.media.opener import Opener
from mtmd.media.previews import preview
from mtmd.media.reader import Picture
from mtmd.media.source import data_url_bytes
from mtmd.media.video import Video
from mtmd.server.refusals import Refusal
from mtmd.server.schema import Strict

_DRAWERS = 2


class SearchRequest(Strict):
    """One of `text`, `image` as a data URL, and `like` as a hit's id, with `seconds` for a video's moment."""

    model_config = ConfigDict(extra="forbid")

    text: Annotated[str, Field(pattern=r"\S", max_length=4096)] | None = None
    image: Annotated[str, Field(pattern="^data:")] | None = None
    like: str | None = None
    seconds: float | None = None
    k: Annotated[int, Field(ge=1, le=1000)] = 10

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if [self.text, self.image, self.like].count(None) != 2:
            raise ValueError("give one of text, image and like")
        return self


class _Snapshot(NamedTuple):
    stamp: object
    opened: Index
    numbers: dict[str, int]
    """By id, which is a name's hash, and so outlasts the index's next run."""


class SearchService:
    """An index with its model. It is opened again when a run of `mtmd embed` has changed it."""

    def __init__(self, folder: Path, loader: Loader, model: str | None = None) -> None:
        self._folder, self._lock = folder.absolute(), threading.Lock()
        self._snapshot: _Snapshot | None = None
        self._drawers = ThreadPoolExecutor(_DRAWERS, thread_name_prefix="mtmd-draw")
        index = self._current().opened
        self._searcher, self._manifest = Searcher(index, loader, model), index.manifest
        self._opener = Opener(loader.get_read_options(), None, index.manifest.settings["video_fps"])
        self.reads_text = self._searcher.load()

    def __len__(self) -> int:
        return len(self._current().opened.names)

    def vector(self, request: SearchRequest) -> Tensor:
        """Run the model on a query's sentence or picture."""
        if request.text is not None:
            return self._searcher.text_vectors([request.text])[0]
        opener = replace(self._opener, contents={"the picture": data_url_bytes(request.image or "")})
        (_, media), *others = opener.expand("the picture")
        if others:
            raise MediaError(f"this document has {1 + len(others)} pages; search by a picture of one")
        return self._searcher.media_vector(media)

    def hits(self, request: SearchRequest, vector: Tensor | None) -> list[dict[str, Any]]:
        index, number = self._item(request.like) if request.like is not None else (self._current().opened, 0)
        index.manifest.refuse_other(self._manifest)
        vector = index.vector_of(number, request.seconds) if vector is None else vector
        return [
            _written(index, hit)
            for hit in IndexSearcher(index).nearest(vector, request.k, sentence=request.text or "")
        ]

    async def picture(self, item_id: str, side: int, seconds: float | None) -> bytes:
        """Draw an item as a JPEG, so that no file's own bytes or metadata reach a browser as a picture."""
        return await asyncio.wrap_future(self._drawers.submit(self._drawn, item_id, side, seconds))

    def video(self, item_id: str) -> str:
        if not isinstance(self._media(item_id), Video):
            raise Refusal(404, "item_not_found", "this item is no video")
        return self._place(item_id)

    def _drawn(self, item_id: str, side: int, seconds: float | None) -> bytes:
        media = self._media(item_id)
        try:
            picture = preview(media, self._opener.options, side, seconds)
        except MediaError as error:
            raise _unreadable() from error
        picture.thumbnail((side, side))
        picture.save(file := io.BytesIO(), "JPEG", quality=88)
        return file.getvalue()

    def _media(self, item_id: str) -> Picture | Video | Audio:
        try:
            return self._opener.one(self._place(item_id))
        except MediaError as error:  # whose message has the path
            raise _unreadable() from error

    def _place(self, item_id: str) -> str:
        """Another file may have taken its place, and that one was never indexed."""
        index, number = self._item(item_id)
        path = path_in(entry := index.entry(number), index.home)
        if not FileVersion.from_entry(entry).matches_file(path):
            raise _unreadable()
        return index.place_in(entry)

    def _item(self, item_id: str) -> tuple[Index, int]:
        _, index, numbers = self._current()
        if item_id not in numbers:
            raise Refusal(404, "item_not_found", "the index has no such item; search again")
        return index, numbers[item_id]

    def _current(self) -> _Snapshot:
        with self._lock:
            stamp = exists(lines := self._folder / slots.FILE) and change_stamp(lines)
            if self._snapshot is None or self._snapshot.stamp != stamp:
                (index := Index(self._folder)).warm_up()
                self._snapshot = _Snapshot(stamp, index, {_id_of(n): at for at, n in enumerate(index.names)})
            return self._snapshot


def _id_of(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))


def _written(index: Index, hit: Hit) -> dict[str, Any]:
    is_video = index.entry(hit.number)["layout"].get("timestamps")
    keys = hit.as_json() | {
        "id": _id_of(hit.name),
        "kind": "video" if is_video else "page" if hit.page else "picture",
    }
    del keys["path"]
    return keys | {"name": as_utf8(hit.name)}


def _unreadable() -> Refusal:
    cause = "this item's file has moved, changed or cannot be read; run mtmd embed again"
    return Refusal(404, "item_not_found", cause)

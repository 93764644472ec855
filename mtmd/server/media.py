"""A request's pictures, pages, videos, sound and embeddings: fetched, checked and encoded."""

import base64
from typing import Any

from torch import Tensor

from mtmd.chat.messages import PartOptions, Verbatim
from mtmd.embedding import Embedding
from mtmd.encoding.cache import OpenedMedia
from mtmd.errors import CheckpointError, MediaError
from mtmd.input_warnings import InputWarning
from mtmd.media.audio import Audio
from mtmd.media.pages import Page, pages, whereabouts
from mtmd.media.sniff import sniff
from mtmd.media.soundtrack import is_sound_alone
from mtmd.media.source import as_data_url, data_url_bytes, data_url_frames, named
from mtmd.media.video import Video
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.server.refusals import Refusal, not_offered
from mtmd.server.schema import (
    EmbedsPart,
    File,
    FilePart,
    Link,
    MediaPart,
    Part,
    ProcessorOptions,
    SoundLinkPart,
    SoundPart,
    TextPart,
    VideoPart,
)
from mtmd.server.service import Service
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel
from mtmd.types import MediaKey

_Content = bytes | list[bytes] | Page
"""A file, a video's frames, or a page."""
_MOST_WITH_THE_KNOWN = 2048


class MediaReader:
    """Collects one request's media. What it fetches counts as body."""

    def __init__(
        self,
        service: Service,
        max_tokens: int | None,
        body_bytes: int,
        space: EmbeddingModel | None = None,
        defaults: ProcessorOptions | None = None,
    ) -> None:
        """With a `space`, the media is for that retriever's tower."""
        settings = service.settings
        self._service, self._tower = service, service.search_tower if space else service.tower
        self._hearing = None if space else service.hearing
        is_beside = space and service.tower.cache.has_tower  # the operator's budget is then the other model's
        self._budget = (Budget() if is_beside else settings.budget).capped(
            settings.max_media_tokens, max_tokens
        )
        self._fps = settings.video_fps or (space.video_fps if space else None)
        self._room, self._defaults = settings.max_body_bytes - body_bytes, defaults or ProcessorOptions()
        self._seen, self._new = dict[object, OpenedMedia](), set[MediaKey]()
        self.media: list[OpenedMedia] = []
        self._speech, self._unheard = "", list[InputWarning]()

    @property
    def losses(self) -> list[InputWarning]:
        return self._unheard + [loss for media in self.media for loss in media.losses]

    async def encode(self) -> dict[MediaKey, Tensor]:
        return await self._tower.encode(self.media)

    def progress(self) -> float:
        return self._tower.get_progress(self._new)

    async def parts(self, part: Part) -> list[dict[str, Any]]:
        """Return a message's parts, which hold nothing that could be taken for a path."""
        if isinstance(part, TextPart):
            return [{"type": "text", "text": Verbatim(part.text)}]
        shown = [{"type": "image", "image": item} for item in (await self.open(part)).values()]
        speech, self._speech = self._speech, ""
        return shown + [{"type": "text", "text": Verbatim(speech)}] * bool(speech)

    async def open(self, part: MediaPart) -> dict[int | None, OpenedMedia]:
        """Return a document's pages by their numbers, or any other item under None."""
        name = f"{part.type} {len(self.media) + 1}"
        if isinstance(part, EmbedsPart):
            embedding = await self._service.read(self._embedding, part.image_embeds, name)
            return {None: self._counted(embedding)}
        if isinstance(part, SoundPart | SoundLinkPart):
            url = as_data_url(part.input_audio.data) if isinstance(part, SoundPart) else part.audio_url.url
            return await self._with_sound(await self._content(url, name), name, PartOptions(), Audio)
        if isinstance(part, FilePart):
            name = (part.file.filename or name)[:200]
            source: File | Link = part.file
        else:
            source = part.video_url if isinstance(part, VideoPart) else part.image_url
        keys = part.model_dump(exclude_none=True) | source.model_dump(exclude_none=True)
        content = await self._content(source.url, name)
        for key in {"page", "page_range", "page_numbers"} & keys.keys():
            raise not_offered(key, "a document's part takes `pages`")
        kind = await self._service.read(
            lambda: "video" if isinstance(content, list) else sniff(named(content, name), name)
        )
        is_video = kind == "video" or isinstance(part, VideoPart)
        options = self._defaults.under(PartOptions.of(keys, is_video=is_video))
        if isinstance(content, bytes) and (is_video or kind == "audio"):
            is_sound = not isinstance(part, VideoPart) and await self._service.read(is_sound_alone, content)
            return await self._with_sound(content, name, options, Audio if is_sound else Video)
        if isinstance(content, list) or not (kind in ("pdf", "tiff") or "pages" in keys):
            return {None: await self.add(content, name, options)}
        found = await self._service.decode(lambda: pages(named(content, name), select=keys.get("pages")))
        return {page.number: await self.add(page, page.name, options) for page in found}

    async def _with_sound(
        self, content: bytes | list[bytes], name: str, options: PartOptions, kind: type[Audio | Video]
    ) -> dict[int | None, OpenedMedia]:
        """In a chat, sound may become text, which is kept for the message."""
        media = self._as_media(content, name, options.fps, kind)
        if self._hearing:
            media, self._speech, losses = await self._service.compute_in_steps(self._hearing.steps(media))
            self._unheard += losses
        return {} if media is None else {None: await self.add(content, name, options, media)}

    async def add(
        self, content: _Content, name: str, options: PartOptions, media: Media | None = None
    ) -> OpenedMedia:
        """Check and size an item, which then waits compressed. One that comes again is decoded once."""
        if not (cache := self._tower.cache).has_tower:
            other = (
                "a tower for search only; use /v1/embeddings" if self._service.space else "no vision tower"
            )
            raise Refusal(400, "no_vision_tower", f"this server has {other}")

        if media is None:
            media = await self._service.read(self._as_media, content, name, options.fps)

        def opened() -> OpenedMedia:
            if (key := (_identity(content), options, type(media))) not in self._seen:
                self._seen[key] = cache.open(
                    cache.plan_media(media, self._budget, options), hold_pixels=False
                )
            return self._seen[key]

        decode = self._service.decode_stream if isinstance(media, Audio | Video) else self._service.decode
        return self._counted(await decode(opened))

    def _counted(self, media: OpenedMedia) -> OpenedMedia:
        """Only what the tower must encode counts, so that a conversation can go on."""
        self.media.append(media)
        self._new.update(() if isinstance(media.content, Tensor) else [media.key])
        if len(self._new) > (limit := self._service.settings.max_media):
            cause = f"over {limit} pictures, pages or videos that are new to the server, which is its limit"
            advice = "send fewer at a time, or choose a document's with `pages`"
            raise Refusal(400, "too_many_media", f"the request has {cause}; {advice}")
        if len(self.media) > _MOST_WITH_THE_KNOWN:
            raise Refusal(
                400, "too_many_media", f"the request has over {_MOST_WITH_THE_KNOWN} pictures in all"
            )
        return media

    def _as_media(self, content: _Content, name: str, fps: float | None, kind: type | None = None) -> Media:
        if isinstance(content, Page):
            return content
        if isinstance(content, list):
            return Video([named(frame, f"{name}, frame {n}") for n, frame in enumerate(content, 1)], fps=fps)
        file = named(content, name)
        kind = kind or {"audio": Audio, "video": Video}.get(sniff(file, name))
        return Audio(file) if kind is Audio else Video(file, fps=fps or self._fps) if kind else file

    async def _content(self, url: str, name: str) -> bytes | list[bytes]:
        if url[:5].lower() == "data:":
            return await self._service.read(lambda: data_url_frames(url) or data_url_bytes(url))
        content = await self._service.fetcher.fetch(url, name, self._room)
        self._room -= len(content)
        return content

    def _embedding(self, text: str, name: str) -> OpenedMedia:
        try:
            embedding = Embedding.load(base64.b64decode(text, validate=True))
        except (ValueError, MediaError) as error:
            raise MediaError(f"{name} must be base64 of Embedding.to_bytes(): {error}") from error
        try:
            return self._tower.cache.open(self._tower.cache.plan_media(embedding, self._budget))
        except CheckpointError as error:  # it is of another model, which is the client's fault
            raise MediaError(error.reason, *error.remedies) from error


def _identity(content: _Content) -> object:
    if isinstance(content, Page):
        return whereabouts(content)
    return tuple(content) if isinstance(content, list) else content

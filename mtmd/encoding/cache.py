"""The embedding cache: encodes media, and keeps the recently used embeddings."""

import hashlib
import threading
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol, cast

from cachetools import LRUCache
from torch import Tensor

from mtmd.config import Config
from mtmd.embedding import Embedding
from mtmd.embedding.lineage import are_related
from mtmd.encoding.batching import decode_plan
from mtmd.encoding.pipeline import Pipeline, run_to_completion
from mtmd.errors import CheckpointError, Error, Hint, PromptError, or_raise
from mtmd.input_warnings import InputWarning
from mtmd.media.reader import stored_digest
from mtmd.media.source import name_of, rereadable
from mtmd.media.video import Video
from mtmd.models.families import VLM_FAMILIES
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media, Plan
from mtmd.types import Layout, MediaKey

_MAX_ABS_VALUE = 1e12  # its square, in a norm, still fits float32


class BudgetOptions(Protocol):
    """One input's overrides of the token budget, such as a chat message part's."""

    @property
    def min_pixels(self) -> float | None: ...
    @property
    def max_pixels(self) -> float | None: ...
    def applied_to(self, budget: Budget, config: Config, frame_count: int, /) -> Budget: ...


class PlannedMedia(NamedTuple):
    """Media of which only the header has been read. Decoding may still transpose its layout."""

    media: Media | Embedding
    layout: Layout
    plan: Plan | None


class OpenedMedia(NamedTuple):
    """Decodable media. `content` is its embedding values if available, or else the plan to decode it."""

    key: MediaKey
    content: Tensor | Plan
    cache_key: MediaKey | None = None
    """The key that is computed without decoding. A precomputed embedding has none."""
    losses: tuple[InputWarning, ...] = ()


class EmbeddingCache:
    """Encodes media with one tower, behind a thread-safe LRU cache."""

    def __init__(self, pipeline: Pipeline | None, width: int, limit_bytes: int) -> None:
        self._pipeline, self._width = pipeline, width
        self._entries = LRUCache[MediaKey, Embedding](limit_bytes, lambda entry: entry.values.nbytes)
        self._lock = threading.Lock()

    @property
    def has_tower(self) -> bool:
        return self._pipeline is not None

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise PromptError("this text model has no vision tower", Hint("give one as {}", "mmproj"))
        return self._pipeline

    def plan_media(
        self, media: Media | Embedding, budget: Budget, options: BudgetOptions | None = None
    ) -> PlannedMedia:
        if isinstance(media, Embedding):
            self._validate_embedding(media)
            return PlannedMedia(media, media.layout, None)
        media = rereadable(media)
        preprocessor = self.pipeline.preprocessor
        if options is not None:
            has_frames = isinstance(media, Video) and (options.min_pixels or options.max_pixels)
            frame_count = preprocessor.plan(media, budget).layout.grid.frames if has_frames else 1
            budget = options.applied_to(budget, self.pipeline.runner.config, frame_count)
        plan = preprocessor.plan(media, budget)
        return PlannedMedia(media, plan.layout, plan)

    def open(self, planned: PlannedMedia, *, hold_pixels: bool = True) -> OpenedMedia:
        """Decode `planned` unless it is cached. Keep the resized pixels only if `hold_pixels` is set."""
        media, _, plan = planned
        if isinstance(media, Embedding) or plan is None:
            values = cast(Embedding, media).values.float().cpu().contiguous()
            key = MediaKey(hashlib.sha256(values.numpy(force=True).data).hexdigest(), planned.layout)
            return OpenedMedia(key, values, losses=cast(Embedding, media).losses)
        digest = stored_digest(media)
        if digest and (entry := self._get_entry(cache_key := MediaKey(digest, plan.layout))) is not None:
            losses = tuple(loss._replace(name=name_of(media)) for loss in entry.losses)  # this caller's name
            return OpenedMedia(MediaKey(digest, entry.layout), entry.values, cache_key, losses)
        item = plan.open()
        if digest is None or digest != stored_digest(media):  # the file may have changed meanwhile
            digest = item.digest()
        if hold_pixels:
            resized = item.shrunk()
            plan = plan._replace(open=lambda: resized)
        return OpenedMedia(MediaKey(digest, item.layout), plan, MediaKey(digest, plan.layout), item.losses)

    def lookup(self, media: OpenedMedia) -> Tensor | None:
        """Return the embedding values if they are precomputed or cached."""
        if isinstance(media.content, Tensor):
            return media.content
        cached = self._get_entry(media.cache_key) if media.cache_key else None
        return None if cached is None else cached.values

    def iter_batches(
        self, medias: Sequence[OpenedMedia], on_progress: Callable[[float], object] | None = None
    ) -> Generator[bool, None, dict[MediaKey, Tensor | Error]]:
        """Encode the cache misses together, as `Pipeline.iter_batches` does. Return values or errors."""
        outputs: dict[MediaKey, Tensor | Error] = {}
        misses: dict[MediaKey, OpenedMedia] = {}
        for media in medias:
            if (values := self.lookup(media)) is None:
                misses[media.key] = media
            else:
                outputs[media.key] = values
        if misses:
            items = [decode_plan(cast(Plan, media.content)) for media in misses.values()]
            results = yield from self.pipeline.iter_batches(items, on_progress)
            for media, result in zip(misses.values(), results, strict=True):
                outputs[media.key] = result if isinstance(result, Error) else self._store(media, result)
        return outputs

    def encode(self, medias: Sequence[OpenedMedia]) -> dict[MediaKey, Tensor]:
        return {key: or_raise(result) for key, result in run_to_completion(self.iter_batches(medias)).items()}

    def _get_entry(self, cache_key: MediaKey) -> Embedding | None:
        with self._lock:
            return self._entries.get(cache_key)

    def _store(self, media: OpenedMedia, embedding: Embedding) -> Tensor:
        with self._lock:
            if media.cache_key and embedding.values.nbytes <= self._entries.maxsize:
                self._entries[media.cache_key] = embedding
        return embedding.values

    def _validate_embedding(self, embedding: Embedding) -> None:
        values, layout = embedding.values, embedding.layout
        if values.shape[-1] != self._width:
            raise CheckpointError(
                f"the embedding from {embedding.model} is {values.shape[-1]} wide, "
                f"but the text model takes {self._width}"
            )
        if embedding.pool:
            raise PromptError("a pooled embedding has no per-token values; embed again without pooling")
        if layout.family not in VLM_FAMILIES:
            raise PromptError(f"the embedding has an unknown family: {layout.family!r:.40}")
        if pipeline := self._pipeline:
            family, audio_spec = pipeline.runner.config.family, pipeline.preprocessor.ear
            if layout.family not in (family, audio_spec and audio_spec[0]):
                raise PromptError(f"the embedding has {layout.family}'s layout, but the model is {family}")
        if pipeline and not are_related(embedding.model, embedding.lineage, pipeline.name, pipeline.lineage):
            raise CheckpointError(
                f"the embedding is from {embedding.model}, which is another model than {pipeline.name}; "
                "encode the media again with this model"
            )
        parts = VLM_FAMILIES[layout.family].iter_prompt_parts(layout)
        if sum(len(part) for part in parts if isinstance(part, range)) != layout.tokens:
            raise PromptError(f"the embedding's layout is not one that {layout.family} makes")
        if values.shape[:-1] != (layout.tokens,) or not values.abs().max() < _MAX_ABS_VALUE:
            raise PromptError(f"the embedding must hold {layout.tokens} tokens of finite values under 1e12")

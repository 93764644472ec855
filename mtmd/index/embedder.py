"""What turns an item into the values that a folder stores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.embedding import Embedding
from mtmd.embedding.storage import check_range
from mtmd.encoding.pipeline import Pipeline
from mtmd.errors import Error, caught, except_for, or_raise
from mtmd.files import absolute_source, short_name
from mtmd.index.manifest import Manifest
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel
from mtmd.tasks.retrieval.retriever import create_embedding_model


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """A tower or a retriever, with its settings. It reads weights when it needs them, and pickles without."""

    model: str
    loader: Loader
    budget: Budget = field(default_factory=Budget)
    dtype: str = "float32"
    pool: str | None = None
    inherit_srgb: bool = False
    """Whether a folder's `to_srgb` wins over the loader's."""
    opened: CheckpointModel | None = None
    """The model's files, if they are open already."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"opened": None}

    @cached_property
    def lazy_model(self) -> CheckpointModel:
        if self.opened is None:
            return self.loader.open_model(self.model)
        return self.opened.with_overrides(self.loader.overrides or {})

    @property
    def pooling(self) -> str | None:
        """A search tower has no tokens, whatever was asked for."""
        return "model" if self.lazy_model.config.head.pools else self.pool

    @cached_property
    def space(self) -> EmbeddingModel | None:
        return create_embedding_model(self.loader, self.lazy_model) if self.pooling == "model" else None

    @cached_property
    def fingerprint(self) -> str:
        if self.space:
            return self.space.fingerprint()
        return self.lazy_model.compute_fingerprint(self.loader.progress)

    @cached_property
    def loaded(self) -> Pipeline | EmbeddingModel:
        if self.space is None:
            return self.loader.build_pipeline(self.lazy_model, self.loader.prepare_kernels())
        self.space.load()
        return self.space

    def embeddings(self, medias: Iterable[Media | Error]) -> Iterator[Embedding | Error]:
        """Load the model, and return a lazy result for each item. An item that is an error stays one."""
        model = self.loaded
        results = except_for(Error, lambda valid: model.encode_many(valid, self.budget), medias)
        return caught(self._as_stored, results)

    def _as_stored(self, result: Embedding | Error) -> Embedding:
        embedding = or_raise(result).pooled(self.pooling)
        check_range(embedding.values, self.dtype)
        return embedding

    def with_absolute_paths(self) -> Self:
        return replace(self, model=absolute_source(self.model), loader=self.loader.with_absolute_paths())

    def continuing(self, folder: Manifest) -> Self:
        """Return this with a folder's settings wherever the caller has chosen none."""
        if folder.lora and not self.loader.lora and folder.source == absolute_source(self.model):
            adapted = replace(self, loader=replace(self.loader, lora=folder.lora), opened=None)
            return adapted.continuing(folder)
        overrides = folder.overrides_for(self.lazy_model.config) | dict(self.loader.overrides or {})
        precision = self.loader.precision
        if precision == "auto" and folder.settings["precision"] != "int8":
            precision = folder.settings["precision"]
        to_srgb = folder.settings["to_srgb"] if self.inherit_srgb else self.loader.to_srgb
        loader = replace(self.loader, overrides=overrides, precision=precision, to_srgb=to_srgb)
        return replace(self, loader=loader, opened=self.lazy_model)

    def manifest(self, video_fps: float | None) -> Manifest:
        """Describe a folder of its results."""
        loader, config = self.loader, (self.space.lazy_model if self.space else self.lazy_model).config
        settings = {"dtype": self.dtype, "pool": self.pooling, "precision": loader.precision}
        return Manifest(
            model=short_name(self.model),
            fingerprint=self.fingerprint,
            settings=settings | vars(self.budget) | {"to_srgb": loader.to_srgb, "video_fps": video_fps},
            config=config.rounded(),
            source=absolute_source(self.model),
            revision=loader.revision,
            lora=None if loader.lora is None else str(loader.with_absolute_paths().lora),
            lineage=self.lazy_model.lineage,
        )

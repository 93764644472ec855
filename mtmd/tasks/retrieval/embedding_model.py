"""Embedding models: a vision tower, a text encoder, lazy loading and L2 normalization."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from mtmd.checkpoint.formats.location import prefix_errors
from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.devices import choose_device
from mtmd.embedding import Embedding
from mtmd.encoding.pipeline import Pipeline
from mtmd.errors import CheckpointError, Error, PromptError
from mtmd.files import short_name
from mtmd.models.families.family import RetrievalFamily
from mtmd.models.families.settings_table import is_vision_only
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media

TEXT_BATCH_SIZE = 16


class TextEmbeddings(NamedTuple):
    vectors: Tensor
    tokens: int


class EmbeddingModel(ABC):
    """The models behind a `Retriever`. Each loads on first use, so a text query loads no vision tower."""

    video_fps: float | None = None
    """The frame rate used in training, if it differs from the tower's default."""
    is_matryoshka = False
    """Whether a prefix of a vector is a valid embedding (Matryoshka training)."""

    def __init__(self, loader: Loader, lazy_model: CheckpointModel) -> None:
        self.loader, self.lazy_model, self.name = loader, lazy_model, short_name(lazy_model.name)
        self.width = lazy_model.config.head.out_width
        self._lock = threading.RLock()

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.loader.build_pipeline(self.lazy_model, self.loader.prepare_kernels())

    def load(self) -> Pipeline:
        """Load the models that embed media."""
        return self.pipeline

    @abstractmethod
    def load_text(self) -> object:
        """Load the models that embed text, or raise if there are none."""

    def fingerprint(self) -> str:
        """Hash all weights that affect an image's vector."""
        return self.lazy_model.compute_fingerprint(self.loader.progress)

    def encode_many(self, media_items: Iterable[Media], budget: Budget) -> Iterator[Embedding | Error]:
        """Like `Pipeline.encode_many`, with one unit vector per item."""
        for result in self.load().encode_many(media_items, budget):
            try:
                yield result if isinstance(result, Error) else self.pool_embedding(result)
            except PromptError as error:  # too long for the text model
                yield error

    def pool_embedding(self, embedding: Embedding) -> Embedding:
        """Pool the tower's tokens into the item's unit vector."""
        return replace(embedding, values=self._normalize(self._pool_tokens(embedding)), pool="model")

    def encode_text(self, texts: Sequence[str]) -> TextEmbeddings:
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str):
                raise PromptError(f"text {number} is a {type(text).__name__}, not a string")
            if text.encode(errors="replace").decode() != text:
                raise PromptError(f"text {number} is not valid Unicode")
        with self._lock:
            starts = range(0, len(texts), TEXT_BATCH_SIZE)
            batches = [self._embed_texts(texts[start : start + TEXT_BATCH_SIZE]) for start in starts]
        vectors = torch.cat([torch.empty(0, self.width), *(vectors for vectors, _ in batches)])
        return TextEmbeddings(self._normalize(vectors), sum(tokens for _, tokens in batches))

    @abstractmethod
    def _pool_tokens(self, embedding: Embedding) -> Tensor: ...

    @abstractmethod
    def _embed_texts(self, texts: Sequence[str]) -> tuple[Tensor, int]: ...

    @property
    def _repository(self) -> Repository:
        assert self.lazy_model.location is not None
        return self.lazy_model.location.repository

    def _normalize(self, vectors: Tensor) -> Tensor:
        with prefix_errors(self.name):
            if not vectors.isfinite().all():
                raise CheckpointError("the weights give NaN or infinity; the file may be damaged")
        return functional.normalize(vectors, dim=1)


class DualEncoder(EmbeddingModel):
    """SigLIP, CLIP and DINOv2: a vision tower with a pooling head, and an optional text tower."""

    _text_tower: Callable[[Sequence[str]], tuple[Tensor, int]] | None = None

    @cached_property
    def pipeline(self) -> Pipeline:
        pipeline = self.loader.build_pipeline(self.lazy_model, self.loader.prepare_kernels())
        drafts_jpegs = self.loader.precision != "float32"
        return replace(pipeline, preprocessor=replace(pipeline.preprocessor, drafts_jpegs=drafts_jpegs))

    def load_text(self) -> Callable[[Sequence[str]], tuple[Tensor, int]]:
        if (text_config := cast(RetrievalFamily, self.lazy_model.family).text) is None:
            raise PromptError(f"{self.name} has no text tower; to embed text, use a SigLIP or CLIP model")
        if is_vision_only(self.lazy_model.checkpoint.settings):
            raise PromptError(f"{self.name} is a vision model alone; to embed text, use the whole model")
        with self._lock, prefix_errors(self.lazy_model.name):
            if self._text_tower is None:
                from mtmd.tasks.retrieval.text_tower import TextTower

                device = choose_device(self.loader.device)
                self._text_tower = TextTower(self._repository, text_config, self.width, device)
            return self._text_tower

    def _pool_tokens(self, embedding: Embedding) -> Tensor:
        return embedding.values

    def _embed_texts(self, texts: Sequence[str]) -> tuple[Tensor, int]:
        return self.load_text()(texts)

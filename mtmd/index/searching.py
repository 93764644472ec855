"""A query's vector, by the model and the settings that made it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import cast

from torch import Tensor

from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import CheckpointError, Hint, PromptError, or_raise
from mtmd.index.embedder import Embedder
from mtmd.index.index import Index
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel

_ADVICE = Hint("give the model that it was made with as {}", "model"), Hint("see {}", "revision")


class Searcher:
    """An index with its model, which loads at the first query. `model` is where that is, if it has moved."""

    def __init__(self, index: Index, loader: Loader, model: str | None = None) -> None:
        self._index, self._loader, self._model = index, loader, model

    def load(self) -> bool:
        """Load all that any query needs, and say whether a sentence can be one."""
        self._check_weights()
        _ = self._embedder.loaded
        with suppress(PromptError):
            self.text_vectors(["a"])
            return True
        return False

    def text_vectors(self, texts: list[str]) -> Tensor:
        if self._index.pool != "model":
            raise PromptError(
                f"{self._index.folder} holds the means of {self._index.manifest.model}'s tokens, which no "
                "sentence can be compared with; search it by a picture, or embed again with a retriever"
            )
        with ThreadPoolExecutor(2) as meanwhile:  # imports and a sentence leave a core free
            meanwhile.submit(self._index.warm_up)
            space, checked = cast(EmbeddingModel, self._embedder.space), meanwhile.submit(self._check_weights)
            try:
                return space.encode_text(texts).vectors
            finally:
                checked.result()

    def media_vector(self, media: Media) -> Tensor:
        with ThreadPoolExecutor(1) as meanwhile:
            meanwhile.submit(self._index.warm_up)
            self._check_weights()
            return or_raise(next(self._embedder.embeddings([media]))).values.flatten()

    def _check_weights(self) -> None:
        embedder, manifest = self._embedder, self._index.manifest
        if not manifest.fits(embedder.lazy_model.config) or embedder.fingerprint != manifest.fingerprint:
            cause = f"{self._index.folder} was made with other weights than those of {embedder.model}"
            raise CheckpointError(cause, *_ADVICE)

    @cached_property
    def _embedder(self) -> Embedder:
        folder, manifest, settings = self._index.folder, self._index.manifest, self._index.manifest.settings
        loader = replace(
            self._loader,
            revision=self._loader.revision or (None if self._model else manifest.revision),
            precision=settings["precision"] if self._loader.precision == "auto" else self._loader.precision,
            to_srgb=settings["to_srgb"],
        )
        budget = Budget(settings["min_tokens"], settings["max_tokens"])
        model = self._model or manifest.location
        try:
            embedder = Embedder(model=model, loader=loader, budget=budget, pool=self._index.pool)
            return embedder.continuing(manifest)
        except CheckpointError as error:
            raise CheckpointError(f"{folder}: {error.reason}", *_ADVICE) from error

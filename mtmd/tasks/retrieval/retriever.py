"""The retrieval API: media and text as unit vectors in one embedding space."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from mtmd.checkpoint.formats.location import prefix_errors, resolve_location
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import CheckpointError, Hint, MediaError, PromptError, or_raise
from mtmd.files import StrPath
from mtmd.models.families import FAMILIES, VLM_FAMILIES
from mtmd.models.families.settings_table import VISION_ONLY_SUFFIX
from mtmd.options import takes
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.retrieval.embedding_model import DualEncoder, EmbeddingModel
from mtmd.tasks.retrieval.last_token import LastToken

DEFAULT_RETRIEVER = "google/siglip2-base-patch16-224"


class Retriever:
    """An embedding model for search. Create one with `mtmd.load_retriever`. It is thread-safe."""

    def __init__(self, model: EmbeddingModel) -> None:
        self._model = model

    @property
    def width(self) -> int:
        """The length of a vector."""
        return self._model.width

    def __repr__(self) -> str:
        return f"Retriever({self._model.name!r}, width={self.width})"

    def encode_media(
        self, medias: Iterable[Media], *, min_tokens: int | None = None, max_tokens: int | None = None
    ) -> Tensor:
        """Return float32 unit vectors on the CPU: [items, width]."""
        if isinstance(medias, str | bytes | os.PathLike) or not isinstance(medias, Iterable):
            raise MediaError("encode_media takes a list or an iterator of media, even for one item")
        results = self._model.encode_many(medias, Budget(min_tokens, max_tokens))
        return torch.cat([torch.empty(0, self.width), *(or_raise(result).values for result in results)])

    def encode_text(self, texts: Iterable[str]) -> Tensor:
        """Like `encode_media`, for text. The first call loads the text tower."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise PromptError("encode_text takes a list of strings, even for one text")
        return self._model.encode_text(list(texts)).vectors


@dataclass(frozen=True)
class _RetrieverLoader(Loader):
    model: StrPath | None = None


@takes(_RetrieverLoader)
def load_retriever(loader: _RetrieverLoader) -> Retriever:
    """Load a model for search. The options are those of `load`.

    Args:
        model: A SigLIP, SigLIP 2, CLIP, DINOv2 or Qwen3-VL-Embedding, local or on the hub.
            None is google/siglip2-base-patch16-224.
    """
    loader.prepare_kernels()
    source = DEFAULT_RETRIEVER if loader.model is None else loader.model
    model = create_embedding_model(loader, loader.open_model(source))
    model.load()
    return Retriever(model)


def is_embedding_only(source: str, revision: str | None) -> bool:
    """Return whether config.json names an embedding-only family, such as SigLIP, rather than a VLM."""
    if (location := resolve_location(source, revision)).is_gguf:
        return False
    with prefix_errors(location.name):
        model_type = SafetensorsCheckpoint(location.repository).settings.get("model_type", default=None)
    model_type = str(model_type).removesuffix(VISION_ONLY_SUFFIX)
    return any(model_type in FAMILIES[name].model_types for name in FAMILIES.keys() - VLM_FAMILIES)


def create_embedding_model(loader: Loader, lazy_model: CheckpointModel) -> EmbeddingModel:
    """Create the embedding model for a checkpoint, without reading its weights."""
    if lazy_model.config.head.pools:
        return DualEncoder(loader, lazy_model)
    if lazy_model.config.family == "qwen3vl" and lazy_model.checkpoint.format == "safetensors":
        return LastToken(loader, lazy_model)
    raise CheckpointError(
        f"{lazy_model.name} is not a retriever; supported are SigLIP, SigLIP 2, CLIP, DINO, ViT "
        "and Qwen3-VL-Embedding, in safetensors",
        Hint("for the mean of another tower's tokens, see {}", "pool", "mean"),
    )

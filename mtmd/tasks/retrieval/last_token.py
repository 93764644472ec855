"""Qwen3-VL-Embedding: anything goes through the text model as a chat turn, whose last token is its vector."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from mtmd.chat.messages import Message, Slot
from mtmd.chat.prompt import PromptBuilder
from mtmd.checkpoint.formats.location import prefix_errors
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.embedding import Embedding
from mtmd.encoding.pipeline import Pipeline, run_to_completion
from mtmd.errors import Error, PromptError
from mtmd.generation import sequence
from mtmd.generation.backends.interface import BackendOptions, TextBackend
from mtmd.generation.engine import GenerationEngine
from mtmd.media.video import Video, at_rate
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media
from mtmd.tasks.retrieval.embedding_model import EmbeddingModel
from mtmd.types import MediaKey

if TYPE_CHECKING:
    from mtmd.generation.tokenizer import HfTokenizer

# Those of the makers' own script, which differ from their processor's files.
_INSTRUCTION, _VIDEO_FPS = "Represent the user's input.", 1.0
_LIMITS = {"min_pixels": 4 * 32**2, "max_pixels": 1800 * 32**2, "video_max_pixels": 2 * 7680 * 32**2}
_MAX_TOKENS = 32768


def is_for_embedding(lazy_model: CheckpointModel) -> bool:
    """Recognise Qwen3-VL-Embedding by its name or its modules.json, since its config is a chat model's."""
    files = lazy_model.location.repository.files if lazy_model.location else ()
    return lazy_model.config.family == "qwen3vl" and (
        "modules.json" in files or "embed" in lazy_model.name.lower()
    )


class LastToken(EmbeddingModel):
    video_fps, is_matryoshka = _VIDEO_FPS, True
    _loaded: tuple[GenerationEngine, PromptBuilder] | None = None

    def __init__(self, loader: Loader, lazy_model: CheckpointModel) -> None:
        if not is_for_embedding(lazy_model):
            warnings.warn(
                f"{lazy_model.name} does not look like Qwen3-VL-Embedding, and a model for chat finds little",
                stacklevel=2,
            )
        super().__init__(loader, lazy_model.with_overrides(_LIMITS | dict(loader.overrides or {})))

    def load(self) -> Pipeline:
        self.load_text()
        return self.pipeline

    def load_text(self) -> tuple[GenerationEngine, PromptBuilder]:
        with self._lock, prefix_errors(self.lazy_model.name):
            if self._loaded is None:
                from mtmd.generation.backends.transformers_loading import TextCheckpoint

                loader = self.loader
                options = BackendOptions(device=loader.device, precision=loader.precision, parallel=1)
                model = TextCheckpoint(self._repository).load(options, headless=True)
                # A cached prefix would make a vector's last bits depend on the previous input.
                engine = GenerationEngine(model, enable_prefix_caching=False)
                self._loaded = engine, PromptBuilder(model.tokenizer)
            return self._loaded

    def fingerprint(self) -> str:
        digest = hashlib.sha256(super().fingerprint().encode())
        whole = SafetensorsCheckpoint(self._repository)
        with prefix_errors(self.lazy_model.name):
            for name in sorted(name for name in whole.names if "language_model." in name):
                for rows in whole.read(name).flatten().split(2**24):
                    digest.update(rows.float().numpy().data)
        return f"sha256:{digest.hexdigest()}"

    def encode_many(self, medias: Iterable[Media], budget: Budget) -> Iterator[Embedding | Error]:
        sampled = (at_rate(media, _VIDEO_FPS) if isinstance(media, Video) else media for media in medias)
        return super().encode_many(sampled, budget)

    def _pool_tokens(self, encoded: Embedding) -> Tensor:
        return self._embed_turn(Slot(), {MediaKey("", encoded.layout): encoded.values})[0]

    def _embed_texts(self, texts: Sequence[str]) -> tuple[Tensor, int]:
        vectors, counts = zip(*(self._embed_turn(text, {}) for text in texts), strict=True)
        return torch.cat(vectors), sum(counts)

    def _embed_turn(self, content: str | Slot, media: Mapping[MediaKey, Tensor]) -> tuple[Tensor, int]:
        """Return the last token's hidden state as [1, width], and the token count."""
        engine, builder = self.load_text()
        backend = cast(TextBackend, engine.backend)
        messages = [Message("system", [_INSTRUCTION]), Message("user", [content])]
        prompt = builder.build(messages, list(media), None)
        if prompt.token_count > (limit := min(backend.context, _MAX_TOKENS)):
            raise PromptError(f"it has {prompt.token_count} tokens, and {self.name} reads {limit}")
        tokens = prompt.expand_tokens() + cast("HfTokenizer", backend.tokenizer).suffix_tokens
        request = sequence.Sequence(tokens=tokens, embeddings=media, is_pooling=True)
        return cast(Tensor, run_to_completion(engine.run_request(request)).pooled_output)[None], len(tokens)

"""The embedding API."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, overload

import torch
from torch import Tensor

from mtmd.config import Config
from mtmd.embedding import Embedding
from mtmd.encoding.pipeline import Pipeline
from mtmd.encoding.runner import EncoderRunner
from mtmd.errors import Error, MediaError, or_raise
from mtmd.files import StrPath
from mtmd.models.vision.features import Features, patchify_images, select_main_frames
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media, Preprocessor


class Encoder:
    """A vision tower with its preprocessor and projector. It is thread-safe; `mtmd.load` creates one."""

    def __init__(
        self,
        pipeline: Pipeline,
        export: Callable[[StrPath, str], None],
        load_dense_runner: Callable[[], EncoderRunner] | None = None,
    ) -> None:
        self._pipeline, self._export = pipeline, export
        self._load_dense_runner = load_dense_runner
        self._dense_runner: EncoderRunner | None = None
        self._dense_runner_lock = threading.Lock()

    @property
    def config(self) -> Config:
        return self._pipeline.runner.config

    @property
    def width(self) -> int:
        """The size of one token's embedding."""
        return self.config.embedding_width

    @property
    def device(self) -> torch.device:
        return self._pipeline.runner.kernels.device

    @property
    def precision(self) -> str:
        return self._pipeline.runner.kernels.precision

    @property
    def kernels(self) -> str:
        """The name of the set of kernels in use."""
        return self._pipeline.runner.kernels.name

    @property
    def preprocess(self) -> Preprocessor:
        """Call as `preprocess(media, min_tokens=, max_tokens=)` for `Patches`. It pickles without weights."""
        return self._pipeline.preprocessor

    def __repr__(self) -> str:
        return f"Encoder({self._pipeline.name!r}, width={self.width}, {self.precision} on {self.device})"

    def count_tokens(
        self, media: Media, *, min_tokens: int | None = None, max_tokens: int | None = None
    ) -> int:
        """Return the number of tokens that `encode` would produce, without running the tower."""
        return self.preprocess.plan(media, Budget(min_tokens, max_tokens)).layout.tokens

    def encode(
        self, media: Media, *, min_tokens: int | None = None, max_tokens: int | None = None
    ) -> Embedding:
        """Encode one item."""
        [result] = self._pipeline.encode([self.preprocess.open(media, Budget(min_tokens, max_tokens))])
        return or_raise(result)

    @overload
    def encode_many(
        self,
        medias: Iterable[Media],
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        on_error: Literal["raise"] = "raise",
    ) -> Iterator[Embedding]: ...

    @overload
    def encode_many(
        self,
        medias: Iterable[Media],
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        on_error: Literal["yield"],
    ) -> Iterator[Embedding | Error]: ...

    def encode_many(
        self,
        medias: Iterable[Media],
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        on_error: str = "raise",
    ) -> Iterator[Embedding | Error]:
        """Encode lazily and in order. With `on_error="yield"`, an invalid item yields its error."""
        validate_many_arguments("encode", medias, on_error, MediaError)
        results = self._pipeline.encode_many(medias, Budget(min_tokens, max_tokens))
        return results if on_error == "yield" else (or_raise(result) for result in results)

    def features(
        self,
        media: Media,
        *,
        layers: Iterable[int] | None = None,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
    ) -> Features:
        """Return the tower's output before the projector, in float32 on the CPU. Tiles count as frames.

        Args:
            layers: Indices of the blocks whose outputs to return too. Negative indices count from the end.
        """
        patches = self.preprocess(media, min_tokens=min_tokens, max_tokens=max_tokens)
        frames = select_main_frames(patches, self.config)
        return self._get_dense_runner().extract_features(frames, layers, torch.device("cpu"))

    def forward_features(self, pixel_values: Tensor, *, layers: Iterable[int] | None = None) -> Features:
        """Like `features`, for normalised [batch, 3, height, width], unresized. Returns on its device."""
        frames = patchify_images(pixel_values, self.config)
        device = getattr(pixel_values, "device", self.device)
        return self._get_dense_runner().extract_features(frames, layers, device)

    def save_gguf(self, path: StrPath, *, type: str = "bf16") -> None:
        """Write an mmproj file for llama.cpp, atomically, in "f32", "f16", "bf16" or "q8_0".

        The weights are reread from the checkpoint, so the encoder's precision has no effect on them.
        """
        self._export(path, type)

    def _get_dense_runner(self) -> EncoderRunner:
        """Return the runner for dense features. If it has its own precision, the first call loads it."""
        if self._load_dense_runner is None:
            return self._pipeline.runner
        with self._dense_runner_lock:
            self._dense_runner = self._dense_runner or self._load_dense_runner()
            return self._dense_runner


def validate_many_arguments(method: str, medias: object, on_error: str, error_type: type[Error]) -> None:
    """Validate the arguments that `encode_many` and `generate_many` share."""
    if on_error not in ("raise", "yield"):
        raise error_type(f'on_error must be "raise" or "yield", not {on_error!r:.40}')
    if isinstance(medias, str | bytes | os.PathLike) or not isinstance(medias, Iterable):
        raise MediaError(f"{method}_many takes a list or an iterator of media; for one item, use {method}")


def get_pipeline(encoder: Encoder) -> Pipeline:
    """Internal: return the pipeline behind the public methods."""
    return encoder._pipeline

"""Loading an encoder. The checkpoint's headers are validated before any weight is read."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self, cast

from mtmd.checkpoint.formats.location import Location, open_adapter, resolve_location
from mtmd.checkpoint.loading.export import export_gguf
from mtmd.checkpoint.loading.lazy_model import CheckpointModel, LazyModel
from mtmd.devices import choose_device, use_threads
from mtmd.encoding.encoder import Encoder
from mtmd.encoding.pipeline import AudioVisualPipeline, Pipeline
from mtmd.files import StrPath, absolute_source, short_name
from mtmd.kernels.interface import Kernels
from mtmd.kernels.selection import choose_dense_kernels, choose_kernels
from mtmd.media.decoding import MAX_PIXELS, ReadOptions
from mtmd.models.families.family import VlmFamily
from mtmd.options import RunOptions, takes
from mtmd.preprocess.preprocessor import Preprocessor


@dataclass(frozen=True, kw_only=True)
class Loader(RunOptions):
    """The options of `load` as one picklable value. It builds every encoder."""

    revision: str | None = None
    lora: StrPath | None = None
    overrides: Mapping[str, Any] | None = None
    kernels: str = "auto"
    max_image_pixels: int = MAX_PIXELS
    to_srgb: bool = True

    def __post_init__(self) -> None:
        self.get_read_options()

    def get_read_options(self) -> ReadOptions:
        return ReadOptions(self.max_image_pixels, self.to_srgb)

    def prepare_kernels(self) -> Kernels:
        """Set the thread count and choose the kernels. An invalid option raises here, before any download."""
        kernels = choose_kernels(self.kernels, self.precision, choose_device(self.device))
        use_threads(self.threads)
        return kernels

    def resolve_location(self, source: StrPath) -> Location:
        location = resolve_location(source, self.revision)
        return location if self.lora is None else location.with_adapter(open_adapter(self.lora))

    def with_absolute_paths(self) -> Self:
        """Return a copy whose paths do not depend on the working directory."""
        return replace(self, lora=self.lora and absolute_source(os.fspath(self.lora)))

    def open_model(self, source: StrPath | Location, *, full_shards: bool = False) -> CheckpointModel:
        location = source if isinstance(source, Location) else self.resolve_location(source)
        return CheckpointModel.open(location, self.overrides, full_shards=full_shards)

    def build_preprocessor(self, lazy_model: LazyModel) -> Preprocessor:
        spec = cast(VlmFamily, lazy_model.family).audio_encoder if lazy_model.open_audio_encoder else None
        audio = spec and (spec.family.name, spec.feature_extractor)
        return Preprocessor(lazy_model.config, self.get_read_options(), ear=audio)

    def build_pipeline(self, lazy_model: LazyModel, kernels: Kernels) -> Pipeline:
        runner = lazy_model.build_runner(kernels, self.progress)
        name = short_name(lazy_model.name)
        arguments = name, lazy_model.lineage, self.build_preprocessor(lazy_model), runner, self.progress
        if (open_audio := lazy_model.open_audio_encoder) is None:
            return Pipeline(*arguments)
        # The audio encoder quantises its tokens to codes, which a small rounding error can change.
        get_kernels = partial(choose_kernels, "auto", "float32", kernels.device)
        return AudioVisualPipeline(
            *arguments, cache(lambda: self.build_pipeline(open_audio(), get_kernels()))
        )

    def build_encoder(self, lazy_model: CheckpointModel, kernels: Kernels) -> Encoder:
        dense_kernels = choose_dense_kernels(self.kernels, self.precision, kernels)
        return Encoder(
            self.build_pipeline(lazy_model, kernels),
            partial(export_gguf, lazy_model, progress=self.progress),
            partial(lazy_model.build_runner, dense_kernels, self.progress) if dense_kernels else None,
        )


@dataclass(frozen=True)
class _TowerLoader(Loader):
    source: StrPath


@takes(_TowerLoader)
def load(loader: _TowerLoader) -> Encoder:
    """Load a vision tower, without its text model.

    Args:
        source: An mmproj GGUF file, a safetensors directory, `org/repo` or `org/repo/file.gguf`.
        device: Any torch device. None selects the best available one.
        precision: "float32", "bfloat16", "int16", "int8", or "auto" for this device's fastest but int8.
        threads: Sets torch's thread count, for the whole process.
        revision: A branch, tag or commit on the hub.
        lora: A PEFT adapter, as a directory or a hub name, which is merged into the weights.
        overrides: Settings that replace the checkpoint's, such as `{"merger_norm": "rms"}`.
        kernels: "auto" for the fastest set, or "native", "torch", "triton" or "reference".
        progress: Whether slow steps show a bar on stderr. None shows it on a terminal.
        max_image_pixels: A larger image or frame is rejected from its header.
        to_srgb: Apply images' embedded colour profiles. The models' own pipelines do not.
    """
    kernels = loader.prepare_kernels()
    lazy_model = loader.open_model(loader.source)
    if lazy_model.location and (adapter := lazy_model.location.adapter) and not adapter.modifies_tower:
        warnings.warn(f"{adapter.name} modifies only the text model, so the tower is unchanged", stacklevel=3)
    return loader.build_encoder(lazy_model, kernels)

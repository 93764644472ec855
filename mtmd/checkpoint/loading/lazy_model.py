"""A model's structure on the meta device, whose weights are read on demand."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from mtmd.checkpoint.formats.adapter import Adapter
from mtmd.checkpoint.formats.gguf_reader import GgufCheckpoint
from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.location import Location, prefix_errors
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.formats.weight_map import Shape, WeightMap
from mtmd.config import Config
from mtmd.embedding.lineage import checked_lineage, sketch
from mtmd.encoding.packer import WeightPacker
from mtmd.encoding.runner import EncoderRunner
from mtmd.errors import CheckpointError, brief
from mtmd.kernels.interface import Kernels
from mtmd.layers.meta_device import init_empty_weights
from mtmd.models.families import FAMILIES, detect_family
from mtmd.models.families.family import Family, VlmFamily
from mtmd.models.vision.vision_model import VisionModel
from mtmd.progress import progress_bar

LINEAGE_KEY = "mtmd.lineage"

# Stored indexes contain fingerprints, which hash the weights in the order of these keys.
_FINGERPRINT_KEYS = {
    r"^tower\.stem\.conv": "embed",
    r"^tower\.stem\.positions": "positions",
    r"^tower\.norm": "projector.tower_norm",
    r"^projector\.deepstack": "inner",
    r"\.attn\.proj": ".out",
    r"^tower\.|attn\.|mlp\.": "",
}


@dataclass(frozen=True)
class LazyModel:
    """The source of a runner, a trainable model or an exported file, which read one weight at a time."""

    name: str
    config: Config

    def read(self, name: str) -> Tensor:
        """Return the parameter `name` on the CPU, in newly allocated memory."""
        raise NotImplementedError

    def read_token_embeddings(self) -> Mapping[str, Tensor]:
        """Return the text model's token embeddings that the family's mmproj must contain, if available."""
        raise NotImplementedError

    @property
    def open_audio_encoder(self) -> "Callable[[], LazyModel] | None":
        """A function that opens the model's audio encoder, if it has one beside the vision tower."""
        return None

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.family]

    @cached_property
    def weight_map(self) -> WeightMap:
        return self.family.get_weight_map(self.config)

    @cached_property
    def skeleton(self) -> VisionModel:
        try:
            with init_empty_weights():
                return VisionModel(self.config)
        except (RuntimeError, TypeError) as error:  # sizes whose product overflows
            raise CheckpointError(f"no model can have these sizes: {brief(error)}") from error

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(parameter.shape) for name, parameter in self.skeleton.named_parameters()}

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    @cached_property
    def lineage(self) -> str:
        """The identifier that this tower's embeddings record, so that another model can reject them."""
        matrices = (name for name in reversed(self.shapes) if len(self.shapes[name]) == 2)
        with prefix_errors(self.name):
            return self._get_inherited_lineage() or sketch(self.read(next(matrices)))

    def _get_inherited_lineage(self) -> str | None:
        raise NotImplementedError

    def build_runner(self, kernels: Kernels, progress: bool | None) -> EncoderRunner:
        with self.open_reader("loading the tower", progress) as read:
            packer = WeightPacker(self.skeleton, read, kernels, self.family.min_precisions(self.skeleton))
            return EncoderRunner(self.skeleton, packer)

    def compute_fingerprint(self, progress: bool | None) -> str:
        """Hash the weights' values. The result does not depend on the file's format or path."""
        digest = hashlib.sha256()
        with self.open_reader("fingerprinting the tower", progress) as read:
            for name in sorted(self.shapes, key=_get_fingerprint_key):
                digest.update(read(name).float().contiguous().numpy().data)
        return f"sha256:{digest.hexdigest()}"

    @contextmanager
    def open_reader(self, label: str, progress: bool | None) -> Iterator[Callable[[str], Tensor]]:
        """Yield a `read` function that updates a progress bar. Errors are prefixed with the model's name."""
        with prefix_errors(self.name), progress_bar(label, self.parameter_count, progress) as bar:

            def read(name: str) -> Tensor:
                bar.update((tensor := self.read(name)).numel())
                return tensor

            yield read


@dataclass(frozen=True)
class CheckpointModel(LazyModel):
    """A `LazyModel` that reads from a checkpoint whose headers have been validated."""

    checkpoint: Checkpoint
    location: Location | None = None

    @classmethod
    def open(
        cls, location: Location, overrides: Mapping[str, Any] | None, *, full_shards: bool = False
    ) -> "CheckpointModel":
        """Open and validate `location`. With `full_shards`, the text model's tensors are downloaded too."""
        with prefix_errors(name := location.name):
            family = detect_family(location.open_tower())
            checkpoint = location.open_tower(None if full_shards else family.stored_prefixes)
            model = replace(cls.from_checkpoint(name, checkpoint, family, overrides), location=location)
            if model._adapter:
                model._adapter.validate_targets(model.shapes)
            return model

    @classmethod
    def from_checkpoint(
        cls, name: str, checkpoint: Checkpoint, family: Family, overrides: Mapping[str, Any] | None
    ) -> "CheckpointModel":
        lazy_model = cls(name, family.read_config(checkpoint).overridden(overrides or {}), checkpoint)
        lazy_model.weight_map.validate(checkpoint, lazy_model.shapes, family.list_tower_tensors(checkpoint))
        return lazy_model

    @property
    def open_audio_encoder(self) -> Callable[[], LazyModel] | None:
        spec = self.family.audio_encoder if isinstance(self.family, VlmFamily) else None
        if not (spec and self.location and (opener := spec.find_checkpoint(self.location, self.checkpoint))):
            return None
        return prefix_errors(self.name)(lambda: self.from_checkpoint(self.name, opener(), spec.family, None))

    @property
    def source_paths(self) -> Collection[Path]:
        """The GGUF files, or the model directory, that the weights are read from."""
        if isinstance(self.checkpoint, GgufCheckpoint):
            return self.checkpoint.paths
        return [self.checkpoint.directory] if isinstance(self.checkpoint, SafetensorsCheckpoint) else []

    def with_overrides(self, settings: Mapping[str, Any]) -> "CheckpointModel":
        return replace(self, config=self.config.overridden(settings))

    def read(self, name: str) -> Tensor:
        tensor = self.weight_map.read(self.checkpoint, name, self.shapes[name])
        return self._adapter.merge(name, tensor) if self._adapter else tensor

    @cached_property
    def _adapter(self) -> Adapter | None:
        """The adapter, unless the checkpoint merges it itself."""
        adapter = self.location.adapter if self.location else None
        return adapter if adapter and adapter.has_mtmd_names else None

    def _get_inherited_lineage(self) -> str | None:
        return checked_lineage(self.checkpoint.settings.get(LINEAGE_KEY, default=None))

    def read_token_embeddings(self) -> Mapping[str, Tensor]:
        if self.location is None or not isinstance(self.family, VlmFamily):
            return {}
        with prefix_errors(self.name):
            read = self.location.read_token_embedding
            embeddings = {name: read(name, token) for name, token in self.family.text_embeddings.items()}
        return {name: embedding for name, embedding in embeddings.items() if embedding is not None}


def _get_fingerprint_key(name: str) -> str:
    for pattern, key in _FINGERPRINT_KEYS.items():
        name = re.sub(pattern, key, name)
    return name

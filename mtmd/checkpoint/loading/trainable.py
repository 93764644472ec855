"""`mtmd.load_model`: the trainable PyTorch module, and its conversion to a file or an encoder."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch

from mtmd.checkpoint.loading.export import export_full_model, export_gguf, export_tower, validate_output_path
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.checkpoint.loading.module_model import ModuleModel, SnapshotModel
from mtmd.devices import choose_device
from mtmd.encoding.encoder import Encoder
from mtmd.errors import CheckpointError
from mtmd.files import StrPath
from mtmd.kernels.selection import choose_dense_kernels
from mtmd.layers.meta_device import init_empty_weights
from mtmd.models.vision.vision_model import VisionModel
from mtmd.preprocess.preprocessor import Preprocessor

_GGUF_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.float64: "f32"}


class Model(VisionModel):
    """A tower and its projector, for training, hooks and inspection. `mtmd.load_model` returns one."""

    def __init__(self, lazy_model: CheckpointModel, preprocess: Preprocessor) -> None:
        with init_empty_weights():
            super().__init__(lazy_model.config)
        self.preprocess = preprocess
        self._name, self._source_json = lazy_model.name, lazy_model.checkpoint.settings.tree
        self._token_embeddings, self._lineage = lazy_model.read_token_embeddings(), lazy_model.lineage
        self._source = lazy_model.location
        # Saving over an adapter's base would lose the base, and the next load would merge the adapter twice.
        self._protected_paths = list(lazy_model.source_paths) if self._source and self._source.adapter else []

    def save(self, path: StrPath, *, with_text: bool = False) -> None:
        """Write a directory under the family's published names, or an mmproj if `path` ends in .gguf.

        The weights keep their dtype, and PEFT's adapters are merged into the copy that is written.

        Args:
            with_text: Write the full model, with the source's text model, tokenizer and processor.
        """
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise CheckpointError(f"a model is saved to a path, not {path!r:.60}")
        validate_output_path(path, self._protected_paths)
        lazy_model = self._to_lazy_model()
        if os.fsdecode(path).lower().endswith(".gguf"):
            if with_text:
                raise CheckpointError(f"{path}: an mmproj holds only a tower; save with_text to a directory")
            file_types = {_GGUF_TYPES.get(parameter.dtype, "f32") for parameter in self.parameters()}
            export_gguf(lazy_model, path, file_types.pop() if len(file_types) == 1 else "f32", progress=None)
        elif with_text:
            export_full_model(lazy_model, self._source, path, progress=None)
        else:
            export_tower(lazy_model, path, self._source_json, progress=None)

    def to_encoder(self, *, precision: str = "auto", kernels: str = "auto") -> Encoder:
        """Return an optimised `Encoder` on this device, with a copy of the current weights."""
        loader = Loader(device=next(self.parameters()).device, precision=precision, kernels=kernels)
        lazy_model, chosen_kernels = self._to_lazy_model(), loader.prepare_kernels()
        build_dense_runner = None
        if dense_kernels := choose_dense_kernels(kernels, precision, chosen_kernels):
            # Training may change the weights before the first request for features.
            snapshot = SnapshotModel.from_model(lazy_model)
            build_dense_runner = partial(snapshot.build_runner, dense_kernels, None)
        return Encoder(loader.build_pipeline(lazy_model, chosen_kernels), _reject_export, build_dense_runner)

    def _to_lazy_model(self) -> ModuleModel:
        return ModuleModel.from_module(self._name, self, self._token_embeddings, self._lineage)


def load_model(
    source: StrPath,
    *,
    device: str | int | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
    lora: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Load a vision tower and its projector as a `torch.nn.Module`. The other options are those of `load`.

    Args:
        dtype: The dtype of the weights and of the arithmetic.
    """
    if dtype not in list(_GGUF_TYPES):
        raise CheckpointError(f"dtype must be one of {', '.join(map(str, _GGUF_TYPES))}, not {dtype!r:.40}")
    device, loader = choose_device(device), Loader(revision=revision, lora=lora, overrides=overrides)
    lazy_model = loader.open_model(source)
    model = Model(lazy_model, loader.build_preprocessor(lazy_model))
    with lazy_model.open_reader("loading the tower", progress=None) as read:
        model.load_state_dict({name: read(name).to(device, dtype) for name in lazy_model.shapes}, assign=True)
    return model.eval()


def _reject_export(path: StrPath, _: str) -> NoReturn:
    raise CheckpointError(f"{path}: to_encoder keeps no exact weights to write; use the model's save")

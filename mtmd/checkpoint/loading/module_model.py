"""`LazyModel`s of a loaded module: a live view through PEFT's wrappers, and a snapshot."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtmd.checkpoint.loading.lazy_model import LazyModel
from mtmd.errors import CheckpointError
from mtmd.models.vision.vision_model import VisionModel
from mtmd.output import explained_writing


@dataclass(frozen=True)
class ModuleModel(LazyModel):
    """A `LazyModel` that reads the current weights of `model`, which may have been trained."""

    model: VisionModel
    token_embeddings: Mapping[str, Tensor]
    original_lineage: str | None
    """The lineage before any training."""

    @classmethod
    def from_module(
        cls, name: str, model: VisionModel, token_embeddings: Mapping[str, Tensor], lineage: str | None
    ) -> "ModuleModel":
        """Reject a `model` whose structure differs from its config's, since the changes would be lost."""
        lazy_model = cls(name, model.config, model, token_embeddings, lineage)
        for path, expected in lazy_model.skeleton.named_modules():
            actual = lazy_model._get_module(path)
            actual = actual.get_base_layer() if _is_peft_layer(actual) else actual
            if _describe_structure(actual, expected) != _describe_structure(expected, expected):
                raise CheckpointError(
                    f"{path or 'the model'} has been replaced or differs from the structure in its config; "
                    "only weights and PEFT's adapters can be exported"
                )
        return lazy_model

    def read(self, name: str) -> Tensor:
        path, _, parameter = name.rpartition(".")
        module = self._get_module(path)
        with torch.no_grad():
            module = _merge_peft_layer(module) if _is_peft_layer(module) else module
            values: Tensor = getattr(module, parameter)
            return values.detach().to("cpu", copy=True).contiguous()

    def read_token_embeddings(self) -> Mapping[str, Tensor]:
        return self.token_embeddings

    def _get_inherited_lineage(self) -> str | None:
        return self.original_lineage

    def _get_module(self, path: str) -> Any:
        module: nn.Module = self.model
        for name in path.split(".") if path else ():
            module = _unwrap_module(module.get_submodule(name))
        return module


@dataclass(frozen=True)
class SnapshotModel(LazyModel):
    """A copy that takes no resident memory: `weights` map a temporary file, which is freed with them."""

    weights: Mapping[str, Tensor]

    @classmethod
    def from_model(cls, source: LazyModel) -> "SnapshotModel":
        extents = {}
        with explained_writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            for name in source.shapes:
                weight = source.read(name)
                file.write(bytes(-file.tell() % weight.itemsize))  # `view` needs an aligned offset
                extents[name] = slice(file.tell(), file.tell() + weight.nbytes), weight.dtype
                file.write(weight.flatten().view(torch.uint8).numpy().data)
            file.flush()
            data = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
        weights = {name: data[extent].view(dtype) for name, (extent, dtype) in extents.items()}
        return cls(source.name, source.config, weights)

    def read(self, name: str) -> Tensor:
        return self.weights[name].view(self.shapes[name]).clone()


def _describe_structure(module: nn.Module, reference: nn.Module) -> tuple[object, ...]:
    """Describe `module` without recursing. A parametrised weight counts as a plain one."""
    names = {name for owner in (module, reference) for name, _ in owner.named_parameters(recurse=False)}
    shapes = {name: getattr(getattr(module, name, None), "shape", None) for name in names}
    children = {name for name, _ in module.named_children()} - {"parametrizations"}
    return type(module).forward, module.extra_repr(), shapes, children


def _unwrap_module(module: Any) -> nn.Module:
    """Unwrap `torch.compile`, and PEFT's wrapper for `modules_to_save`."""
    children = dict(module.named_children())
    if "modules_to_save" in children:
        is_enabled = not module.disable_adapters and module.active_adapters
        module = module.modules_to_save[module.active_adapters[0]] if is_enabled else module.original_module
    unwrapped: nn.Module = children.get("_orig_mod", module)
    return unwrapped


def _is_peft_layer(module: nn.Module) -> bool:
    return hasattr(module, "get_base_layer") and hasattr(module, "merge")


def _merge_peft_layer(layer: Any) -> nn.Module:
    """Return a merged copy of `layer`, so that training can continue on the original."""
    layer = copy.deepcopy(layer)
    if layer.disable_adapters:
        if layer.merged:
            layer.unmerge()
    elif not layer.merged:
        layer.merge()
    base: nn.Module = layer.get_base_layer()
    return base

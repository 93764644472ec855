"""`mtmd.accelerate`: the engine in place of a transformers model's own tower."""

import gc
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from mtmd.checkpoint.formats.interface import InMemoryCheckpoint, Settings
from mtmd.checkpoint.formats.location import prefix_errors
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.encoding.packer import WeightPacker
from mtmd.encoding.runner import FusedStack
from mtmd.errors import CheckpointError
from mtmd.integrations.adapter import Adapter, Blocks, WholeTower
from mtmd.integrations.towers import CALLS
from mtmd.kernels.interface import Kernels
from mtmd.models.families import FAMILIES, refine_family
from mtmd.models.families.family import Family, RetrievalFamily

_WITH_AN_ENCODER = "siglip", "siglip2", "clip", "dinov2"
# A config needs these, and nothing reads them: the model's own processor makes the pixels.
_UNUSED_PREPROCESSING = {
    "image_mean": [0] * 3,
    "image_std": [1] * 3,
    "size": {"longest_edge": 1},
    "min_pixels": 1,
    "max_pixels": 1,
    "min_patches": 1,
    "max_patches": 1,
}


def accelerate[Model: nn.Module](model: Model, *, precision: str = "auto") -> Model:
    """Give a transformers model mtmd's tower in place of its own, which is freed, and return the model.

    The new tower is for inference, and stays on the device where the old one was.

    Args:
        precision: As for `load`.
    """
    with prefix_errors(type(model).__name__):
        family = _family(model)
        is_search = isinstance(family, RetrievalFamily)
        if family.name not in (*CALLS, *_WITH_AN_ENCODER):
            raise CheckpointError(f"accelerate cannot replace {family.name}'s tower; use mtmd.load")
        attribute = "encoder" if is_search else CALLS[family.name].attribute
        whole, owner = _holders(model, attribute, is_search)
        if _is_ours(getattr(owner, attribute), precision):
            return model
        if isinstance(family, RetrievalFamily):
            setattr(owner, attribute, _blocks(owner, family, precision))
        else:
            setattr(owner, attribute, _whole_tower(whole, owner, family, precision))
    vars(whole)["save_pretrained"] = vars(owner)["save_pretrained"] = _refuse_saving
    gc.collect()  # transformers' modules are in reference cycles
    return model


def _whole_tower(whole: Any, owner: nn.Module, family: Family, precision: str) -> WholeTower:
    call = CALLS[family.name]
    old = owner.get_submodule(call.attribute)
    try:
        kept = {path.split(".")[-1]: attrgetter(path)(old) for path in call.keeps}
    except AttributeError as error:
        cause = "this is the code that came with the checkpoint; load it without trust_remote_code"
        raise CheckpointError(cause) from error
    tensors = {f"model.{name}": tensor for name, tensor in owner.state_dict().items()}
    _refuse_adapters(
        name for name in tensors if name.startswith((f"model.{call.attribute}.", *family.stored_prefixes))
    )
    if call.is_converted:
        tensors = revert_weight_conversion(
            whole, {n: t for n, t in tensors.items() if "language_model." not in n}
        )
    tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(family.stored_prefixes)}
    settings = Settings.from_tree(whole.config.to_dict() | {"preprocessor": _UNUSED_PREPROCESSING})
    checkpoint = InMemoryCheckpoint(settings, tensors)
    lazy_model = CheckpointModel.from_checkpoint(type(whole).__name__, checkpoint, family, None)
    tower = WholeTower(lazy_model.build_runner(_kernels(old, precision), progress=None), old, precision, call)
    vars(tower).update(kept)
    return tower


def _blocks(owner: Any, family: RetrievalFamily, precision: str) -> Blocks:
    """Replace only a search tower's blocks, so that any of its classes and sizes of picture will do."""
    settings, tensors = owner.config.to_dict(), owner.state_dict()
    _refuse_adapters(tensors)
    if family.text:
        tensors = {f"vision_model.{name}": tensor for name, tensor in tensors.items()}
        sizes = dict.fromkeys(("size", "crop_size"), settings.get("image_size"))
        settings = {"vision_config": settings, "preprocessor": sizes}
    else:
        tensors = revert_weight_conversion(owner, tensors)
    checkpoint = InMemoryCheckpoint(Settings.from_tree(settings), tensors)
    lazy_model = CheckpointModel(type(owner).__name__, family.read_config(checkpoint), checkpoint)
    skeleton = lazy_model.skeleton
    kernels = _kernels(owner, precision)
    if precision == "auto" and kernels.precision == "bfloat16" and owner.dtype != torch.bfloat16:
        # The blocks' output is the model's dense features. Without x86 kernels, int16 means float32.
        kernels = _kernels(owner, "int16")
    packer = WeightPacker(skeleton, lazy_model.read, kernels, family.min_precisions(skeleton))
    return Blocks(FusedStack(skeleton.tower.blocks, packer), owner, precision)


def _kernels(old: nn.Module, precision: str) -> Kernels:
    return Loader(device=next(old.parameters()).device, precision=precision).prepare_kernels()


def _is_ours(tower: nn.Module, precision: str) -> bool:
    if not isinstance(tower, Adapter):
        return False
    if precision not in (tower.asked_precision, running := tower.engine.kernels.precision):
        raise CheckpointError(f"its tower is mtmd's already, in {running}; load it again")
    return True


def _family(model: Any) -> Family:
    known = {kind: family for family in FAMILIES.values() for kind in family.model_types}
    config: Any = getattr(model, "config", None)
    model_type = getattr(config, "model_type", None)
    if not isinstance(model, nn.Module) or model_type is None:
        raise CheckpointError("accelerate takes a model of transformers; of a pipeline, give it the .model")
    if (model_type := model_type.removesuffix("_vision_model")) not in known:
        raise CheckpointError(f"unknown model type {model_type!r:.60}; the known ones are {', '.join(known)}")
    return refine_family(InMemoryCheckpoint(Settings.from_tree(config.to_dict()), {}), known[model_type])


def _holders(model: nn.Module, attribute: str, is_search: bool) -> tuple[Any, Any]:
    """Return transformers' model, which PEFT may have wrapped, and the module that has the tower."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    owners = [module for module in models if attribute in dict(module.named_children())]
    if is_search:  # its text tower has an encoder too
        owners = [module for module in owners if hasattr(module.config, "patch_size")]
    if not owners:
        raise CheckpointError("it was loaded without its vision tower; use AutoModelForImageTextToText")
    return models[0], owners[0]


def _refuse_adapters(names: Iterable[str]) -> None:
    if any(".base_layer." in name or ".modules_to_save." in name for name in names):
        raise CheckpointError("its tower has PEFT adapters; call merge_and_unload first")


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    raise CheckpointError("an accelerated model has given up its tower's weights; save it before accelerate")

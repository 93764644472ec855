"""Which back end runs a text model. llama.cpp and transformers are slow to import, so they wait."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from mtmd.checkpoint.formats.location import Location, prefix_errors
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.formats.safetensors_writer import is_tower_only
from mtmd.errors import CheckpointError, Hint
from mtmd.extras import require
from mtmd.generation.backends.interface import BackendOptions, TextBackend
from mtmd.generation.backends.native import NativeBackend, NativeCheckpoint
from mtmd.models.families import TOWER_PREFIXES

_LLAMA_RESOURCE_OPTIONS = (
    *("gpu_layers", "batch_size", "ubatch_size", "load_mode"),
    *("split_mode", "main_gpu", "tensor_split", "tensor_overrides"),
)


def open_text_model(location: Location, options: BackendOptions) -> Callable[[], TextBackend]:
    """Refuse what cannot run before any weight is downloaded, and return what loads the rest."""
    with prefix_errors(location.name):
        load = _from_gguf(location, options) if location.is_gguf else _from_safetensors(location, options)
    return prefix_errors(location.name)(load)


def _from_gguf(location: Location, options: BackendOptions) -> Callable[[], TextBackend]:
    if options.text_backend not in ("auto", "llama.cpp"):
        raise _unfit(options, "it is a GGUF file")
    require("llama_cpp", extra="llama", purpose="a GGUF text model", error=CheckpointError)
    from mtmd.generation.backends.llama_backend import LlamaBackend

    return partial(LlamaBackend, location.fetch_text_gguf(), options)


def _from_safetensors(location: Location, options: BackendOptions) -> Callable[[], TextBackend]:
    if is_tower_only(SafetensorsCheckpoint(location.repository), TOWER_PREFIXES):
        raise CheckpointError(
            "this is a saved tower, with no text model",
            Hint("give it as {} beside the model that it came from", "mmproj"),
            Hint("save it with with_text=True"),
        )
    if options.text_backend == "llama.cpp":
        raise _unfit(options, "it is not a GGUF file")
    _validate_llama_options(options)
    if options.text_backend == "native":
        try:
            return partial(NativeBackend, NativeCheckpoint(location.repository, options))
        except CheckpointError as error:
            raise _unfit(options, str(error)) from error
    if options.text_backend == "auto":
        with suppress(CheckpointError):  # transformers may know the model, and otherwise says what is wrong
            if (checkpoint := NativeCheckpoint(location.repository, options)).instruction_set:
                return partial(NativeBackend, checkpoint)
    from mtmd.generation.backends.transformers_loading import TextCheckpoint

    return partial(TextCheckpoint(location.repository).load, options)


def _validate_llama_options(options: BackendOptions) -> None:
    """For the other back ends, reject options that change the logits, and report those that do not."""
    precision_type = {"float32": "f32", "bfloat16": "bf16"}.get(options.precision)
    for name in ("cache_type_k", "cache_type_v"):
        if (cache_type := getattr(options, name)) not in (None, precision_type):
            raise CheckpointError(f"{name}={cache_type!r} requires a GGUF text model, which llama.cpp runs")
    if unused := [name for name in _LLAMA_RESOURCE_OPTIONS if getattr(options, name) is not None]:
        warnings.warn(
            f"{', '.join(unused)}: no effect, since the text model is not a GGUF file", stacklevel=1
        )


def _unfit(options: BackendOptions, cause: str) -> CheckpointError:
    remedy = Hint("{} chooses one that fits", "text_backend", "auto")
    return CheckpointError(f"the {options.text_backend} back end cannot run it: {cause}", remedy)

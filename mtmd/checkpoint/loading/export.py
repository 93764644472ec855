"""Exporting a `LazyModel` to GGUF or safetensors, through the weight map that reads them."""

import os
import re
import shutil
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtmd.checkpoint.formats.adapter import ADAPTER_CONFIG_FILE
from mtmd.checkpoint.formats.gguf_reader import GgufCheckpoint, read_header
from mtmd.checkpoint.formats.gguf_writer import FILE_TYPES, write_gguf
from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.location import Location
from mtmd.checkpoint.formats.pending_save import has_pending_save
from mtmd.checkpoint.formats.repository import LocalRepository, SubdirectoryRepository, validate_file_name
from mtmd.checkpoint.formats.safetensors_reader import PROCESSORS, WEIGHTS_FILE, SafetensorsCheckpoint
from mtmd.checkpoint.formats.safetensors_writer import (
    TOWER_ONLY_KEY,
    has_no_foreign_checkpoint,
    is_tower_only,
    list_full_model_shards,
    unflatten_settings,
    write_directory,
    write_json,
    write_tensors,
)
from mtmd.checkpoint.loading.lazy_model import LINEAGE_KEY, CheckpointModel, LazyModel
from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.files import StrPath, exists
from mtmd.models.families import FAMILIES, TOWER_PREFIXES
from mtmd.models.families.family import RetrievalFamily, VlmFamily
from mtmd.models.families.settings_table import is_vision_only
from mtmd.output import Kind, remove_dead_drafts, write_whole

_GENERAL_KEYS = {
    f"general.{key}" for key in ("architecture", "type", "file_type", "quantization_version", "name")
}


def _is_export(path: Path) -> bool:
    """Whether mtmd wrote `path`. Other writers store the model's name, not its family's, and more keys."""
    metadata = read_header(path, with_tensors=False).metadata
    general_keys = {key for key in metadata if key.startswith("general.")}
    return general_keys == _GENERAL_KEYS and metadata["general.name"] in FAMILIES


def _is_save_target(directory: Path) -> bool:
    return has_pending_save(directory) or has_no_foreign_checkpoint(directory, TOWER_PREFIXES)


_SAVE_TARGET = "an earlier save, nor a directory without another checkpoint"
_MMPROJ_OUTPUT = Kind("an mmproj file that mtmd wrote", _is_export, CheckpointError)
_TOWER_OUTPUT = Kind(_SAVE_TARGET, _is_save_target, CheckpointError, is_folder=True)
_FULL_OUTPUT = replace(
    _TOWER_OUTPUT, is_ours=lambda path: _is_save_target(path) or bool(list_full_model_shards(path))
)
_AUDIO_TOKENIZER = "audio_tokenizer"
_AUXILIARY_FILES = re.compile(
    r"((?!adapter)\w+_config|added_tokens|special_tokens_map|tokenizer|vocab|tekken|modules|normalizer|chat_template)\.json"
    r"|model\.safetensors\.index\.json|(merges|vocab)\.txt|\w+\.(jinja|model|tiktoken)"
    r"|(\w*processing|configuration|modeling|tokenization)_\w+\.py"
)


def export_gguf(lazy_model: LazyModel, path: StrPath, file_type: str, *, progress: bool | None) -> None:
    """Write an mmproj file. One tensor is in memory at a time."""
    family, config, weight_map = lazy_model.family, lazy_model.config, lazy_model.weight_map
    if not isinstance(family, VlmFamily):
        raise CheckpointError(f"an mmproj holds a tower for a text model, and {family.name} is for search")
    if config.is_for_sound:
        raise CheckpointError(
            f"mtmd writes no mmproj for audio; convert {family.name} with llama.cpp's converter"
        )
    if lazy_model.open_audio_encoder:
        warnings.warn(f"{path} will contain only the vision tower, and not the audio encoder", stacklevel=2)
    if file_type not in list(FILE_TYPES):
        raise CheckpointError(f"the file type must be one of {', '.join(FILE_TYPES)}, not {file_type!r}")
    source_paths = lazy_model.source_paths if isinstance(lazy_model, CheckpointModel) else ()
    settings = {"general.name": family.name, "clip.projector_type": family.projector_type}
    settings |= {LINEAGE_KEY: lazy_model.lineage} | family.settings.serialize(config, "gguf")
    shapes = {
        key: tuple(part.shape)
        for name, parameter in lazy_model.skeleton.named_parameters()
        for key, part in weight_map.to_stored(name, parameter.detach(), "gguf").items()
    }
    embeddings = lazy_model.read_token_embeddings()
    for name in family.text_embeddings.keys() - embeddings.keys():
        raise CheckpointError(
            f"{lazy_model.name}: llama.cpp requires the text embedding of {family.text_embeddings[name]} "
            "in an mmproj; convert a directory that has the text model and its tokenizer.json"
        )
    shapes |= {name: tuple(embedding.shape) for name, embedding in embeddings.items()}
    remove_dead_drafts(Path(os.path.realpath(path)).parent)
    with (
        write_whole(path, _MMPROJ_OUTPUT, reads=source_paths) as staging,
        lazy_model.open_reader("writing the tower", progress) as read,
    ):
        stored = (weight_map.to_stored(name, read(name), "gguf") for name in lazy_model.shapes)
        tensors = (tensor for parts in chain(stored, [embeddings]) for tensor in parts.values())
        # Rounding to bfloat16 can be as large as an adapter's whole update.
        float32_names = _find_merged_tensors(lazy_model) if file_type == "bf16" else ()
        write_gguf(staging, file_type, settings, shapes, tensors, float32_names)
        written = family.read_config(GgufCheckpoint(staging))
        for name, value in _find_lost_settings(config, written).items():
            actual = getattr(written, name)
            raise CheckpointError(f"GGUF has no key for {name}={value!r}, so it would be read as {actual!r}")


def _find_merged_tensors(lazy_model: LazyModel) -> list[str]:
    """Return the GGUF names of the tensors into which an adapter is merged."""
    if not (isinstance(lazy_model, CheckpointModel) and lazy_model.location and lazy_model.location.adapter):
        return []
    adapter, weight_map = lazy_model.location.adapter, lazy_model.weight_map
    names: list[str] = []
    for name, parameter in lazy_model.skeleton.named_parameters():
        stored_names = weight_map.get_stored_names(name, lazy_model.checkpoint)
        if any(map(adapter.has_target, [name] if adapter.has_mtmd_names else stored_names)):
            names += weight_map.to_stored(name, parameter.detach(), "gguf")
    return names


def validate_output_path(path: StrPath, source_paths: Collection[Path]) -> None:
    """Reject an output `path` that is one of `source_paths`, under any spelling or symlink."""
    if exists(path) and any(exists(source) and source.samefile(path) for source in source_paths):
        raise CheckpointError(f"{path}: not replaced, since this run reads it; write to another path")


def export_tower(
    lazy_model: LazyModel, path: StrPath, source_json: Mapping[str, Any] | None, *, progress: bool | None
) -> None:
    """Write the tower as safetensors under the family's published names, with `source_json` if any."""
    family, config = lazy_model.family, lazy_model.config
    tree = source_json
    if tree is None:  # the source is an mmproj file
        if config.is_for_sound:
            raise CheckpointError("an audio encoder can be saved only if it was loaded from safetensors")
        settings = family.settings.serialize(config, "safetensors")
        tree = unflatten_settings({"model_type": family.model_types[0]} | settings)
    has_text = not isinstance(family, RetrievalFamily) or (
        family.text is not None and not is_vision_only(Settings.from_tree(dict(tree)))
    )
    with (
        write_directory(path, _TOWER_OUTPUT) as staging,
        lazy_model.open_reader("writing the tower", progress) as read,
    ):
        stored = dict(lazy_model.read_token_embeddings())
        for name in lazy_model.shapes:
            _add_parts(stored, lazy_model.weight_map.to_stored(name, read(name), "safetensors"))
        write_json(staging, tree, lazy_model.lineage, overrides={})
        write_tensors(staging / WEIGHTS_FILE, stored)
        overrides = _get_overrides(lazy_model, staging)
        write_json(staging, tree, lazy_model.lineage, overrides, lacks_text_model=has_text)


def export_full_model(
    lazy_model: LazyModel, source: Location | None, path: StrPath, *, progress: bool | None
) -> None:
    """Copy `source` with its tower replaced by that of `lazy_model`. One shard is in memory at a time."""
    if source is None or source.is_gguf:
        raise CheckpointError(f"{lazy_model.name} has no text model to save; load the full safetensors model")
    if exists(Path(path, ADAPTER_CONFIG_FILE)):
        raise CheckpointError(
            f"{path} holds an adapter, which transformers would apply again; save to another directory"
        )
    with (
        write_directory(path, _FULL_OUTPUT) as staging,
        lazy_model.open_reader("writing the model", progress) as read,
    ):
        repository, weight_map, tower = source.repository, lazy_model.weight_map, dict[str, Tensor]()
        checkpoint = SafetensorsCheckpoint(repository)
        tree = checkpoint.settings.tree or {}
        is_vlm = isinstance(lazy_model.family, VlmFamily)
        if TOWER_ONLY_KEY in tree or (is_vlm and is_tower_only(checkpoint, TOWER_PREFIXES)):
            raise CheckpointError("it contains only a tower, with no text model to save; load the full model")
        if CheckpointModel.open(source, None).open_audio_encoder:
            (staging / _AUDIO_TOKENIZER).mkdir()
            for file in SubdirectoryRepository.files:
                shutil.copyfile(
                    repository.fetch(f"{_AUDIO_TOKENIZER}/{file}"), staging / _AUDIO_TOKENIZER / file
                )
        for name in lazy_model.shapes:
            parts = weight_map.to_stored(name, read(name), "safetensors").values()
            _add_parts(tower, dict(zip(weight_map.get_stored_names(name, checkpoint), parts, strict=True)))
        config = {key: value for key, value in tree.items() if key not in PROCESSORS}
        write_json(staging, config, lazy_model.lineage, overrides={})
        for file in filter(_AUXILIARY_FILES.fullmatch, repository.files):
            shutil.copyfile(repository.fetch(file), staging / file)
        get_shard = checkpoint.shards.__getitem__
        for shard, names in groupby(sorted(checkpoint.names, key=get_shard), get_shard):
            tensors = {
                name: tower.pop(name).view(checkpoint.get_shape(name))
                if name in tower
                else checkpoint.read_any_dtype(name)
                for name in names
            }
            write_tensors(staging / Path(validate_file_name(shard)).name, tensors, is_full=True)
        write_json(staging, config, lazy_model.lineage, _get_overrides(lazy_model, staging))


def _add_parts(stored: dict[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    """Add `parts` to `stored`, concatenating the parameters that share one stored tensor."""
    for name, part in parts.items():
        stored[name] = torch.cat([stored[name], part]) if name in stored else part.clone()


def _get_overrides(lazy_model: LazyModel, directory: Path) -> dict[str, Any]:
    written = lazy_model.family.read_config(SafetensorsCheckpoint(LocalRepository(directory)))
    return _find_lost_settings(lazy_model.config, written)


def _find_lost_settings(expected: Config, written: Config) -> dict[str, Any]:
    actual = written.rounded()
    return {
        name: getattr(expected, name) for name, value in expected.rounded().items() if actual[name] != value
    }

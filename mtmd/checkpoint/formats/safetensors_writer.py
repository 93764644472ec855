"""Writing a model as a directory of transformers' files. docs/formats.md describes it."""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from torch import Tensor

from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.pending_save import (
    apply_pending_save,
    commit_save,
    is_inside,
    list_files,
    recover_save,
)
from mtmd.checkpoint.formats.repository import LocalRepository
from mtmd.checkpoint.formats.safetensors_reader import (
    INDEX_FILE,
    PROCESSORS,
    WEIGHTS_FILE,
    SafetensorsCheckpoint,
    read_json,
)
from mtmd.embedding.storage import read_header
from mtmd.errors import CheckpointError, brief
from mtmd.files import StrPath
from mtmd.formats import SAVED_MODEL_FORMAT
from mtmd.output import Kind, check_output, explained_writing, lock_output, remove_dead_drafts, sync_file

_MTMD_KEY = "mtmd"
_TOWER_FILES = "config.json", WEIGHTS_FILE, *(f"{key}_config.json" for key in PROCESSORS)
_OVERRIDING_FILES = INDEX_FILE, "processor_config.json"
# Loaders read these from a model directory, so one that belongs to another model changes the results.
_LOADED_FILES = re.compile(
    r"((audio_|video_)?(pre)?processor|generation|tokenizer)_config\.json|chat_template\.(json|jinja)"
    r"|(added_tokens|special_tokens_map|tokenizer|vocab|tekken|modules|normalizer)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece|tiktoken)\.model"
)
# transformers would fill in the text model with random values. This key makes it raise, with the value.
TOWER_ONLY_KEY = "transformers_weights"
_TOWER_ONLY_VALUE = "none, since this is a vision tower alone; save it with with_text=True"
_FULL_MODEL_METADATA = {"format": "pt", _MTMD_KEY: "whole"}


def read_saved_overrides(settings: Settings) -> dict[str, Any]:
    """Return the settings of a saved model for which the family's own JSON has no key."""
    if settings.tree is None or _MTMD_KEY not in settings.tree:
        return {}
    SAVED_MODEL_FORMAT.check_version(settings.get(f"{_MTMD_KEY}.version"), CheckpointError)
    overrides: dict[str, Any] = settings.tree[_MTMD_KEY].get("overrides", {})
    return overrides


def unflatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested dictionaries."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def write_json(
    directory: Path,
    tree: Mapping[str, Any],
    lineage: str,
    overrides: Mapping[str, Any],
    *,
    lacks_text_model: bool = False,
) -> None:
    config = {key: value for key, value in tree.items() if key not in (*PROCESSORS, TOWER_ONLY_KEY)}
    config |= {TOWER_ONLY_KEY: _TOWER_ONLY_VALUE} if lacks_text_model else {}
    files = {f"{key}_config.json": tree[key] for key in PROCESSORS if tree.get(key) is not None}
    files["config.json"] = config | {
        _MTMD_KEY: {"version": SAVED_MODEL_FORMAT.version, "lineage": lineage, "overrides": overrides}
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(file: Path, tensors: dict[str, Tensor], *, is_full: bool = False) -> None:
    """Write a shard with the permissions of its sibling config.json, which must exist."""
    try:
        safetensors.torch.save_file(tensors, file, _FULL_MODEL_METADATA if is_full else {"format": "pt"})
    except safetensors.SafetensorError as error:  # also raised when the disk is full
        raise OSError(brief(error)) from error
    shutil.copymode(file.with_name("config.json"), file)  # safetensors ignores the umask


def is_tower_only(checkpoint: SafetensorsCheckpoint, tower_prefixes: tuple[str, ...]) -> bool:
    """Check the tensor names too, since transformers copies the `mtmd` key into a full model's config."""
    has_mtmd_key = _MTMD_KEY in (checkpoint.settings.tree or {})
    return has_mtmd_key and all(name.startswith(tower_prefixes) for name in checkpoint.names)


def has_no_foreign_checkpoint(directory: Path, tower_prefixes: tuple[str, ...]) -> bool:
    """Whether `directory` has no checkpoint, or only a tower that mtmd saved."""
    existing = {name for name in (*_TOWER_FILES, *_OVERRIDING_FILES) if (directory / name).exists()}
    if not existing or existing & set(_OVERRIDING_FILES):
        return not existing
    if WEIGHTS_FILE not in existing:
        return _MTMD_KEY in read_json(LocalRepository(directory), "config.json")
    return is_tower_only(SafetensorsCheckpoint(LocalRepository(directory)), tower_prefixes)


def list_full_model_shards(directory: Path) -> list[Path]:
    """Return the shards of a full model that mtmd saved. transformers does not copy their metadata."""
    names = {WEIGHTS_FILE}
    if (directory / INDEX_FILE).exists():
        names.update(read_json(LocalRepository(directory), INDEX_FILE)["weight_map"].values())
    shards = sorted(path for path in directory.iterdir() if path.name in names)
    for shard in shards:
        with shard.open("rb") as file:
            if read_header(file)[1] != _FULL_MODEL_METADATA:
                return []
    return shards


@contextmanager
def write_directory(path: StrPath, kind: Kind) -> Iterator[Path]:
    """Yield a staging directory, whose files move to `path` only if the block succeeds."""
    with explained_writing(path):
        Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
        recover_save(Path(path))
        with lock_output(path, kind) as output:
            remove_dead_drafts(output.draft.parent)
            output.draft.mkdir()
            yield output.draft
            apply_pending_save(output.target)  # of a writer that was killed while this one waited
            check_output(path, kind)
            old_files = _plan_replacement(output.draft, output.target)
            for name in list_files(output.draft):
                sync_file(output.draft / name)
            if output.target.exists():
                commit_save(output.draft, output.target, old_files)
            else:
                output.draft.rename(output.target)


def _plan_replacement(staging: Path, target: Path) -> set[str]:
    """Return the files of `target` that `staging` supersedes, and record the new ones in its config.json.

    A file that the user added or edited is never superseded. If it conflicts with `staging`, this raises.
    """
    config = read_json(LocalRepository(staging), "config.json")
    has_config = (target / "config.json").exists()
    old_record = read_json(LocalRepository(target), "config.json").get(_MTMD_KEY, {}) if has_config else {}
    old_shards = {shard.name for shard in list_full_model_shards(target)} if target.exists() else set()
    digests = old_record.get("files")
    new_files = set(list_files(staging))
    candidates = {*(path.name for path in target.glob("*")), *(digests or ())}
    existing = {name for name in candidates if (target / name).is_file() and is_inside(target, name)}
    owned = {"config.json", WEIGHTS_FILE, INDEX_FILE, *old_shards} & existing
    if digests is not None:
        owned |= {name for name in existing & set(digests) if _hash_file(target / name) == digests[name]}
    else:  # release 0.3.0 recorded no files
        owned |= existing & {*_TOWER_FILES, *_OVERRIDING_FILES}
        owned |= existing & set(filter(_LOADED_FILES.fullmatch, new_files)) if old_shards else set()

    for name in new_files - owned:
        if (target / name).exists():
            if not _has_same_content(staging / name, target / name):
                raise _build_conflict_error(target / name, "mtmd did not write it")
            (staging / name).unlink()  # it remains the user's file
        elif not is_inside(target, name):
            raise _build_conflict_error((target / name).parent, "it is a symlink")
    is_same_model = digests is not None and old_record.get("lineage") == config[_MTMD_KEY]["lineage"]
    for name in filter(_LOADED_FILES.fullmatch, existing - owned - new_files):
        if name in (digests or ()) or (old_shards and not is_same_model):
            raise _build_conflict_error(target / name, "it would apply to the new model, and may be your own")

    auxiliary_files = (name for name in list_files(staging) if name != "config.json" and not _is_shard(name))
    config[_MTMD_KEY]["files"] = {name: _hash_file(staging / name) for name in auxiliary_files}
    (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return owned


def _has_same_content(first: Path, second: Path) -> bool:
    """JSON files may differ in formatting."""
    if filecmp.cmp(first, second, shallow=False):
        return True
    with suppress(ValueError):
        return first.suffix == ".json" and json.loads(first.read_bytes()) == json.loads(second.read_bytes())
    return False


def _is_shard(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _build_conflict_error(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path}: not replaced, since {cause}; move it away, or save to a new directory")

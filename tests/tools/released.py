"""Describe the documented interface: names, signatures, flags, settings, fingerprints and grids.

With a release's `mtmd` first on the path, `python -m tests.tools.released` records it in tests/golden.
"""

import argparse
import dataclasses
import inspect
import json
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import mtmd
from mtmd.cli import ask, main
from tests.support import GOLDEN, TALL, rewrite_gguf
from tests.tools import make_mimovl, tiny_listeners, tiny_models
from tests.tools.tiny_readers import READERS
from tests.tools.tiny_retrievers import RETRIEVERS

RECORD_PATH = GOLDEN / "released.json"
CONSTRUCTED_BY_USERS = {"AskStage", "Audio", "EncodeStage", "Grid", "Reply", "Video"}
UNDOCUMENTED_MEMBERS = {"count", "index", "layout", "lineage", "losses"}
IMAGE_SIZES = [(1, 1), (451, 300), (31, 639), (1500, 1100)]
BUDGETS = [{}, {"max_tokens": 17}, {"max_tokens": 100}, {"min_tokens": 1}, {"min_tokens": 150}]
AUDIO_SECONDS = [0.1, 1, 29.9, 31]
# Classes that a public function returns, and that `mtmd.__all__` does not name.
RETURNED_MEMBERS = {
    "open_embeddings": ["matrix", "search", "duplicates"],
    "load_model": [
        *("forward", "forward_features", "save", "to_encoder"),
        *("gradient_checkpointing_enable", "gradient_checkpointing_disable"),
    ],
}
GGUF_TOWERS = {"mimovl": lambda directory: make_mimovl.write(None, directory)} | tiny_models.SEEING | READERS
AUDIO_TOWERS = tiny_listeners.LISTENERS | {"whisper": tiny_listeners.whisper}


def describe_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}") for p in parameters
    ]


def describe_python_names(tower_directory):
    """Return the signature of each public function and method, and None for each attribute."""
    signatures = {}
    for name in mtmd.__all__:
        value = getattr(mtmd, name)
        is_callable = name in CONSTRUCTED_BY_USERS or not inspect.isclass(value)
        signatures[name] = describe_signature(value) if is_callable else None
        if inspect.isclass(value) and not issubclass(value, Exception):
            fields = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member_name in [*dir(value), *fields]:
                if not member_name.startswith("_") and member_name not in UNDOCUMENTED_MEMBERS:
                    member = getattr(value, member_name, None)
                    is_method = inspect.isfunction(member) or inspect.ismethod(member)
                    signatures[f"{name}.{member_name}"] = describe_signature(member) if is_method else None
    for name, source in (("open_embeddings", GOLDEN / "folder-v2"), ("load_model", tower_directory)):
        result = getattr(mtmd, name)(source)
        for member_name in RETURNED_MEMBERS[name]:
            signatures[f"{name}().{member_name}"] = describe_signature(getattr(result, member_name))
    return signatures


def describe_flags():
    """Return each command's flags, with their defaults and choices."""
    parsers, flags = [], {}

    def capture_parser(parser, *_):
        parsers.append(parser)
        raise SystemExit

    methods = ("parse_args", "parse_known_args", "parse_intermixed_args")
    with patch.multiple(argparse.ArgumentParser, **dict.fromkeys(methods, capture_parser)):
        for command in (ask, main):
            with suppress(SystemExit):
                command.main([])
    for parser in parsers:
        for action in parser._actions:
            if isinstance(action.choices, dict):
                parsers += action.choices.values()
                continue
            for flag in action.option_strings or [action.metavar]:
                flags[f"{parser.prog} {flag}"] = {
                    "default": action.default,
                    "nargs": action.nargs,
                    "required": action.required,
                    "choices": action.choices or [],
                }
    return flags


def generate_weights(name, shape):
    """Return values that depend on the tensor's name alone, and on no library's version."""
    return np.asarray(np.random.RandomState(zlib.crc32(name.encode())).rand(*shape) / 99)


def write_seeded_gguf(source, directory):
    mtmd.load(source).save_gguf(exported := directory / "exported.gguf", type="f32")
    tensors = {t.name: generate_weights(t.name, t.data.shape) for t in gguf.GGUFReader(exported).tensors}
    return rewrite_gguf(exported, directory / "seeded.gguf", tensors=tensors)


def write_seeded_safetensors(source, directory):
    copy = shutil.copytree(source, directory / "seeded")
    for path in copy.rglob("*.safetensors"):
        tensors = load_file(path).items()
        save_file({n: torch.from_numpy(generate_weights(n, t.shape)).float() for n, t in tensors}, path)
    return copy


def compute_grid(encoder, image, budget):
    with suppress(mtmd.MediaError):  # some families have a minimum size
        return list(encoder.preprocess(image, **budget).grid)
    return None


def make_audio(seconds):
    return mtmd.Audio(tiny_listeners.babble(seconds), rate=16000)


def describe_tower(name, source, directory):
    """Return what an index stores about a tower, its parameters' names, and the sizes that inputs get."""
    checkpoint = (write_seeded_gguf if name in GGUF_TOWERS else write_seeded_safetensors)(source, directory)
    input_path = tiny_listeners.write_wav(directory / "input.wav") if name in AUDIO_TOWERS else TALL
    index_directory = directory / "index"
    assert main.main(["embed", str(input_path), "-m", str(checkpoint), "-o", str(index_directory), "-q"]) == 0
    manifest = json.loads((index_directory / "mtmd.json").read_text())
    encoder = mtmd.load(checkpoint)
    if name in AUDIO_TOWERS:
        sizes = [encoder.count_tokens(make_audio(seconds)) for seconds in AUDIO_SECONDS]
    else:
        images = [Image.new("RGB", size) for size in IMAGE_SIZES]
        sizes = [compute_grid(encoder, image, budget) for image in images for budget in BUDGETS]
    parameter_names = {re.sub(r"\.\d+\.", ".N.", key) for key in mtmd.load_model(checkpoint).state_dict()}
    return {
        "fingerprint": manifest["fingerprint"],
        "config": manifest["config"],
        "sizes": sizes,
        "parameters": sorted(parameter_names),
    }


def describe_mimo_audio(source, directory):
    """MiMo's audio tower has no index of its own, so its token counts and its values stand for it."""
    encoder = mtmd.load(write_seeded_safetensors(source, directory), precision="float32")
    return {
        "sizes": [encoder.count_tokens(make_audio(seconds)) for seconds in AUDIO_SECONDS],
        "values": encoder.encode(make_audio(1)).values[0, :8].tolist(),
    }


def record_interface(scratch):
    towers = {}
    for name, write_checkpoint in (GGUF_TOWERS | RETRIEVERS | AUDIO_TOWERS).items():
        (directory := scratch / name).mkdir()
        write_checkpoint(source := directory / name)
        towers[name] = describe_tower(name, source, directory)
    mimovl = scratch / "mimovl" / "mimovl"
    sections = {
        "python": describe_python_names(mimovl),
        "flags": describe_flags(),
        "towers": towers,
        "mimo_audio": describe_mimo_audio(tiny_listeners.with_mimos_ear(mimovl, scratch / "audio"), scratch),
    }
    blocks = [
        f'"{name}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n}"
        for name, rows in sections.items()
    ]
    RECORD_PATH.write_text("{" + ",\n".join(blocks) + "}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        record_interface(Path(scratch_directory))

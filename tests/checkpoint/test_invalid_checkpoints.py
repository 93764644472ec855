"""Invalid and damaged model files."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mtmd
from tests.support import CAT, WIDE, relative_error, rewrite_gguf

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1457000000\n"
SHARD = "model_pp0_ep0_shard1.safetensors"


@pytest.fixture
def directory(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def get_load_error(source, **options):
    with pytest.raises(mtmd.CheckpointError) as error_info:
        mtmd.load(source, **options).encode(WIDE)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def test_audio_tensors_are_ignored(tiny_gguf, tmp_path, encoder):
    path = rewrite_gguf(
        tiny_gguf,
        tmp_path / "both.gguf",
        {"clip.projector_type": None, "clip.vision.projector_type": "mimovl"},
        {"a.blk.0.ffn_up.weight": np.ones((4, 4)), "mm.a.fc.weight": np.ones((4, 4))},
    )
    assert relative_error(mtmd.load(path, precision="float32").encode(CAT), encoder.encode(CAT)) == 0


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"clip.projector_type": "gemma9"}, {}, "unknown projector type 'gemma9'; the known ones are mimovl"),
        ({}, {"v.blk.3.attn_sinks": None}, "v.blk.3.attn_sinks is missing"),
        ({}, {"v.blk.0.attn_sinks": np.ones(4)}, "v.blk.0.attn_sinks is not used"),
        ({}, {"v.blk.2.ffn_up.weight": np.ones((64, 96))}, "ffn_up.weight is [64, 96]"),
        ({}, {"mm.2.weight": np.full((576, 256), np.nan)}, "NaN"),
        ({}, {"v.blk.1.ffn_down.bias": np.full(64, np.inf)}, "NaN or infinity"),
        ({}, {"v.blk.1.attn_qkv.weight": np.full((512, 64), np.nan)}, "NaN or infinity"),
        ({"clip.vision.embedding_length": 2**24}, {}, "v.patch_embd.weight is [64, 3, 16, 16]"),
        ({"clip.vision.embedding_length": 2**30}, {}, "no model can have these sizes"),
        ({"clip.vision.block_count": 9}, {}, "9 blocks but 7 attention modes"),
        ({"clip.vision.attention.head_count": 5}, {}, "do not divide"),
        ({"clip.vision.window_size": None}, {}, "clip.vision.window_size is missing"),
        ({"clip.vision.wa_pattern_mode": [7] * 7}, {}, "modes must be"),
        ({"clip.vision.image_std": [0.0] * 3}, {}, "image_std must be"),
    ],
)
def test_invalid_gguf_is_rejected_with_its_cause(tiny_gguf, tmp_path, metadata, tensors, cause):
    message = get_load_error(rewrite_gguf(tiny_gguf, tmp_path / "wrong.gguf", metadata, tensors))
    assert "wrong.gguf" in message
    assert cause in message


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 256, 500], ids=["query", "key", "value"])
def test_non_finite_weight_is_detected(tiny_gguf, tmp_path, precision, value, row):
    weight = np.full((512, 64), 0.01)
    weight[row, 3] = value
    file = rewrite_gguf(tiny_gguf, tmp_path / "a.gguf", {}, {"v.blk.1.attn_qkv.weight": weight})
    assert "NaN or infinity" in get_load_error(file, precision=precision)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><p>404", "HTML"),
        (lambda data: data[:300], "truncated"),
        (lambda data: data[:-100], "truncated"),
    ],
)
def test_failed_download_is_diagnosed(tiny_gguf, directory, damage, cause):
    (directory / "a.gguf").write_bytes(damage(tiny_gguf.read_bytes()))
    (directory / SHARD).write_bytes(damage((directory / SHARD).read_bytes()))
    assert cause in get_load_error(directory / "a.gguf")
    assert cause in get_load_error(directory)


def test_source_that_is_not_a_tower_is_rejected(text_gguf, tmp_path):
    assert "text model ('mimo2')" in get_load_error(text_gguf)
    assert "not a GGUF file" in get_load_error(CAT)
    assert "config.json is missing" in get_load_error(tmp_path)
    assert get_load_error("models/absent.gguf") == "models/absent.gguf: no such file or directory"


def test_missing_tensor_or_shard_is_rejected(directory):
    tensors = safetensors.torch.load_file(directory / SHARD)
    del tensors["visual.blocks.4.norm2.weight"]
    safetensors.torch.save_file(tensors, directory / "less")
    (directory / "less").replace(directory / SHARD)
    assert "visual.blocks.4.norm2.weight" in get_load_error(directory)
    (directory / SHARD).unlink()
    assert f"{SHARD} is missing" in get_load_error(directory)


def test_shard_index_rejects_path_traversal(directory):
    index = directory / "model.safetensors.index.json"
    (directory / SHARD).rename(directory.parent / SHARD)
    index.write_text(index.read_text().replace(SHARD, f"../{SHARD}"))
    assert "inside the model's directory" in get_load_error(directory)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "float16"}, "precision must be"),
        ({"kernels": "magic"}, "kernels must be"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"device": "cuda:99"}, "device 'cuda:99'"),
        ({"threads": 0}, "threads must be"),
        ({"overrides": {"colour": 1}}, "cannot override 'colour'"),
        ({"overrides": {"merger_norm": "batch"}}, "one of rms, layer"),
    ],
)
def test_invalid_option_is_rejected(tiny_gguf, options, cause):
    assert cause in get_load_error(tiny_gguf, **options)


def loads_or_raises_checkpoint_error(source):
    """Any other exception fails the test."""
    try:
        return bool(mtmd.load(source).encode(CAT, max_tokens=4).values.isfinite().all())
    except mtmd.CheckpointError as error:
        return "\n" not in str(error)


@settings(max_examples=150)
@given(st.dictionaries(st.integers(4, 6500), st.integers(0, 255), min_size=1, max_size=3))
def test_fuzzed_gguf_header(tiny_gguf, damage):
    data = bytearray(tiny_gguf.read_bytes())
    for offset, value in damage.items():
        data[offset] = value
    (damaged := tiny_gguf.with_name("damaged.gguf")).write_bytes(data)
    assert loads_or_raises_checkpoint_error(damaged)


@settings(max_examples=150)
@given(
    st.sampled_from(["config.json", "preprocessor_config.json"]),
    st.randoms(use_true_random=False),
    st.sampled_from(
        [None, 0, -1, 3, 2**31 - 1, 10**400, 1.5, float("nan"), True, "x\ny", [], [[1]], {"a": 1}]
    ),
)
def test_fuzzed_config(tiny_folder, file, random, value):
    directory = shutil.copytree(tiny_folder, tiny_folder.with_name("damaged"), dirs_exist_ok=True)
    config = json.loads((directory / file).read_text())
    section = random.choice([config, *[config.get("vision_config", config)] * 3])
    section[random.choice(sorted(section))] = value
    (directory / file).write_text(json.dumps(config))
    assert loads_or_raises_checkpoint_error(directory)


def test_out_of_range_sizes_are_rejected_before_use(tiny, tiny_gguf, tmp_path):
    mtmd.load(tiny("kimivl")[0]).save_gguf(valid_path := tmp_path / "a.gguf", type="f32")
    with pytest.raises(mtmd.CheckpointError, match="have width 144"):
        mtmd.load(rewrite_gguf(valid_path, tmp_path / "b.gguf", {"clip.vision.embedding_length": 2**28}))
    with pytest.raises(mtmd.CheckpointError, match="eps must be"):
        mtmd.load(tiny_gguf, overrides={"eps": 10**400})

"""Dense features are accurate for each patch whatever precision="auto" selects for `encode`."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import mtmd
from mtmd.checkpoint.loading.lazy_model import LazyModel
from mtmd.kernels import selection
from tests.support import CAT, DINOV2, SIGLIP2, TALL, relative_error

# In int16, one of its patches has a cosine of 0.96 in SigLIP 2.
SCAN = Path(__file__).parents[2] / "docs" / "scan.jpg"


@pytest.fixture(autouse=True)
def bfloat16_by_default(monkeypatch):
    int16_set = selection.select_instruction_set("int16")
    monkeypatch.setattr(selection, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(selection, "select_instruction_set", {"int16": int16_set}.get)


def load_encoder(source, **options):
    return mtmd.load(source, device="cpu", **options)


def test_features_are_int16(tiny):
    encoder = load_encoder(tiny("dinov2")[0])
    expected = load_encoder(tiny("dinov2")[0], precision="int16")
    pixel_values = torch.randn(1, 3, 56, 56)
    assert encoder.precision == "bfloat16"
    assert encoder.features(CAT).patches.equal(expected.features(CAT).patches)
    assert encoder.forward_features(pixel_values).patches.equal(
        expected.forward_features(pixel_values).patches
    )


@pytest.mark.parametrize(("precision", "expected_count"), [("auto", 2), ("bfloat16", 1)])
def test_second_runner_loads_once_and_only_for_features(tiny, monkeypatch, precision, expected_count):
    calls, build_engine = [], LazyModel.build_runner
    monkeypatch.setattr(LazyModel, "build_runner", lambda *args: calls.append(args) or build_engine(*args))
    encoder = load_encoder(tiny("dinov2")[0], precision=precision)
    encoder.encode(CAT)
    assert len(calls) == 1
    encoder.features(CAT)
    encoder.features(TALL)
    assert len(calls) == expected_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_encoder_features_ignore_later_training(tiny, dtype):
    model = mtmd.load_model(tiny("dinov2")[0], device="cpu", dtype=dtype)
    encoder, expected = model.to_encoder(), model.to_encoder(precision="int16")
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert encoder.features(CAT).patches.equal(expected.features(CAT).patches)


def test_features_survive_deletion_of_the_source(tiny, tmp_path):
    encoder = load_encoder(shutil.copytree(tiny("dinov2")[0], tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    expected = load_encoder(tiny("dinov2")[0], precision="int16")
    assert encoder.features(CAT).patches.equal(expected.features(CAT).patches)


def test_features_reject_weights_modified_in_place(tiny, tmp_path):
    encoder = load_encoder(shutil.copytree(tiny("dinov2")[0], tmp_path / "model"))
    shard = tmp_path / "model" / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(mtmd.CheckpointError, match="has changed"):
        encoder.features(CAT)


def test_accelerated_last_hidden_state_avoids_bfloat16(tiny):
    model = transformers.AutoModel.from_pretrained(tiny("dinov2")[0]).requires_grad_(False)
    pixel_values = torch.randn(1, 3, 56, 56)
    expected = model(pixel_values).last_hidden_state
    assert relative_error(mtmd.accelerate(model)(pixel_values).last_hidden_state, expected) < 1e-3


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_cosine"), [(DINOV2, 0.999), ("google/vit-base-patch16-224", 0.99), (SIGLIP2, 0.95)]
)
def test_every_patch_of_a_real_tower_matches_transformers(name, min_cosine):
    encoder = load_encoder(name)
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixel_values = processor(
        [mtmd.read_image(path) for path in (TALL, SCAN)], return_tensors="pt"
    ).pixel_values
    actual = encoder.forward_features(pixel_values).patches.flatten(1, 2)
    expected = getattr(model, "vision_model", model)(pixel_values).last_hidden_state[:, -actual.shape[1] :]
    assert torch.cosine_similarity(actual, expected, dim=-1).min() > min_cosine

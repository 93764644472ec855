"""Converting a trained model to an encoder, and saving it."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import mtmd
from tests.checkpoint.helpers import encode_with_model, load_and_encode, train_model
from tests.support import ROOT, TALL, needs, relative_error
from tests.tools import released
from tests.tools.tiny_models import SEEING
from tests.tools.tiny_readers import READERS
from tests.tools.tiny_retrievers import RETRIEVERS


@pytest.mark.parametrize("name", ["mimovl", *SEEING])
def test_trained_model_round_trips_through_both_formats(source, tmp_path, name):
    """The second directory comes from a GGUF file, which has no JSON to copy."""
    model = mtmd.load_model(source(name))
    train_model(model, steps=1)
    assert relative_error(encode_with_model(model), load_and_encode(source(name))) > 0.01
    model.save(tmp_path / "first")
    mtmd.load_model(tmp_path / "first").save(tmp_path / "mmproj.gguf")
    mtmd.load_model(tmp_path / "mmproj.gguf").save(tmp_path / "new" / "second")
    for saved in ("first", "mmproj.gguf", "new/second"):
        assert relative_error(load_and_encode(tmp_path / saved), encode_with_model(model)) < 1e-4
        assert mtmd.load(tmp_path / saved).config.rounded() == model.config.rounded()
    assert json.loads((tmp_path / "new/second/config.json").read_text())["mtmd"]["overrides"] == {}


def test_mimovl_is_saved_under_its_published_names(tiny_gguf, tiny_folder, tmp_path):
    mtmd.load_model(tiny_gguf, dtype=torch.bfloat16).save(tmp_path)
    [published] = tiny_folder.glob("*.safetensors")
    actual, expected = map(safetensors.torch.load_file, (tmp_path / "model.safetensors", published))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_saved_directory_stores_overrides_and_version(tiny_folder, tmp_path):
    model = mtmd.load_model(tiny_folder, overrides={"merger_norm": "rms", "max_pixels": 20000})
    model.save(tmp_path)
    assert relative_error(load_and_encode(tmp_path), encode_with_model(model)) < 1e-4
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(mtmd.CheckpointError, match="needs a newer mtmd"):
        mtmd.load(tmp_path)


def test_save_is_atomic_and_replaces_only_an_earlier_save(tiny, tmp_path, monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if not path.is_dir()}

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    full_model_directory = shutil.copytree(tiny("qwen3vl")[0], tmp_path / "whole")
    model = mtmd.load_model(full_model_directory)
    model.save(tmp_path / "tuned")
    (tmp_path / "tuned" / "log.txt").write_text("mine")
    train_model(model, steps=1)
    old_files = read_files()
    with pytest.raises(mtmd.CheckpointError, match="another checkpoint"):
        model.save(full_model_directory)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        for target in ("tuned", "fresh"):
            with pytest.raises(mtmd.Error, match="No space"):
                model.save(tmp_path / target)
    assert read_files() == old_files
    assert len(list(tmp_path.iterdir())) == 2
    model.save(tmp_path / "tuned")
    assert read_files().keys() == old_files.keys()
    assert relative_error(load_and_encode(tmp_path / "tuned"), encode_with_model(model)) < 1e-4


@pytest.mark.parametrize("kernels", ["auto", "torch", "reference"])
def test_to_encoder_snapshots_weights(tiny_gguf, tmp_path, kernels):
    model = mtmd.load_model(tiny_gguf)
    train_model(model)
    encoder, expected = model.to_encoder(precision="float32", kernels=kernels), encode_with_model(model)
    train_model(model)
    assert relative_error(encoder.encode(TALL), expected) < 1e-4
    assert relative_error(encode_with_model(model), expected) > 1e-4
    with pytest.raises(mtmd.CheckpointError, match="the model's save"):
        encoder.save_gguf(tmp_path / "mmproj.gguf")


@needs("peft")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["qkv", "proj"]},
        {"target_modules": "all-linear", "use_dora": True},
        {"target_modules": ["conv", "qkv"], "modules_to_save": ["projector"]},
    ],
    ids=str,
)
def test_lora_trains_and_is_exported(tiny_gguf, tmp_path, options):
    import peft

    base = mtmd.load_model(tiny_gguf)
    base.gradient_checkpointing = True
    untrained, model = encode_with_model(base), peft.get_peft_model(base, peft.LoraConfig(r=4, **options))
    first_loss, *_, last_loss = train_model(model)
    assert last_loss < first_loss
    expected = encode_with_model(model)
    assert relative_error(expected, untrained) > 0.01

    model.save(tmp_path / "mmproj.gguf")
    model.save_pretrained(tmp_path / "adapter")
    assert relative_error(load_and_encode(tmp_path / "mmproj.gguf"), expected) < 1e-4
    assert relative_error(model.to_encoder(precision="float32").encode(TALL), expected) < 1e-4
    with model.disable_adapter():
        assert relative_error(model.to_encoder(precision="float32").encode(TALL), untrained) < 1e-4
    reloaded = peft.PeftModel.from_pretrained(mtmd.load_model(tiny_gguf), tmp_path / "adapter")
    for variant in (model, reloaded, model.merge_and_unload()):
        assert relative_error(encode_with_model(variant), expected) < 1e-4


@needs("peft")
@pytest.mark.parametrize(
    "name", [n for n in ("mimovl", *SEEING, *READERS, *RETRIEVERS) if n != "gemma4_unified"]
)
def test_documented_lora_example_works_for_every_family_with_blocks(source, tmp_path, name):
    page = (ROOT / "docs" / "training.md").read_text()
    namespace = {"model": mtmd.load_model(source(name))}
    exec(re.search(r"## LoRA\s+```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    model = namespace["model"]
    model.projector.requires_grad_(False)  # so that only the adapters change the output
    train_model(model, steps=1)
    expected = encode_with_model(model)
    assert relative_error(load_and_encode(source(name)), expected) > 1e-3
    model.save(tmp_path)
    assert relative_error(load_and_encode(tmp_path), expected) < 1e-4
    assert relative_error(model.to_encoder(precision="float32").encode(TALL), expected) < 1e-4


def test_fingerprint_of_clamped_layers_is_stable(source, tmp_path):
    fingerprint = released.describe_tower("gemma4_small", source("gemma4_small"), tmp_path)["fingerprint"]
    assert fingerprint == "sha256:a75ba2cd646576d26e7bf16bca808fe01ea05898fe5ef72a767b43913f9a6936"


def test_parametrized_weight_is_exported(tiny_gguf):
    model = mtmd.load_model(tiny_gguf)
    nn.utils.parametrizations.weight_norm(model.projector.up)
    train_model(model)
    assert relative_error(model.to_encoder(precision="float32").encode(TALL), encode_with_model(model)) < 1e-4


@pytest.mark.parametrize(
    ("path", "replacement"),
    [
        ("projector.down", nn.Linear(256, 7)),
        ("projector.up", type("Own", (nn.Linear,), {"forward": lambda _, x: x})(256, 256, bias=False)),
        ("projector.act", nn.GELU("tanh")),
        ("tower.blocks.1.scale1", nn.Linear(64, 64)),
        ("tower.blocks", nn.ModuleList()),
        ("classifier", nn.Linear(4, 4)),
    ],
)
def test_changed_structure_is_rejected(tiny_gguf, tmp_path, path, replacement):
    model = mtmd.load_model(tiny_gguf)
    model.set_submodule(path, replacement)
    for export in (model.to_encoder, lambda: model.save(tmp_path / "saved")):
        with pytest.raises(mtmd.CheckpointError, match="has been replaced or differs"):
            export()

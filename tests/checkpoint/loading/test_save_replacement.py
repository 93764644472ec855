"""A save over an existing directory: its source, stale files, the user's files and interruptions."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mtmd
from mtmd.checkpoint.formats.pending_save import PENDING_DIRECTORY
from tests.checkpoint.helpers import encode_with_model, load_and_encode, save_random_adapter
from tests.support import needs, relative_error


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def saved(tiny, tmp_path):
    """A full-model save of SmolVLM, whose source has a chat_template.json."""
    source = shutil.copytree(tiny("smolvlm")[0], tmp_path / "source")
    (source / "chat_template.json").write_text('{"chat_template": "old"}')
    mtmd.load_model(source).save(tmp_path / "saved", with_text=True)
    return tmp_path / "saved"


@pytest.fixture
def other_model(tiny):
    return mtmd.load_model(tiny("qwen25vl")[0])


def remove_file_record(directory):
    """Make config.json as release 0.3.0 wrote it."""
    config = json.loads((directory / "config.json").read_text())
    del config["mtmd"]["files"]
    (directory / "config.json").write_text(json.dumps(config))


@needs("peft")
@pytest.mark.parametrize("output_name", ["saved", "link"])
def test_convert_does_not_replace_its_source(shell, tiny, saved, tmp_path, output_name):
    save_random_adapter(tiny("smolvlm")[1], tmp_path / "lora", target_modules=["q_proj"])
    (tmp_path / "link").symlink_to(saved)
    expected = read_files(saved)
    _, _, stderr = shell("mtmd", "convert", saved, "--lora", tmp_path / "lora", "-o", tmp_path / output_name)
    assert "this run reads it" in stderr
    assert read_files(saved) == expected


@needs("peft")
@pytest.mark.parametrize(("name", "with_text"), [("whole", True), ("tower", False), ("tower.gguf", False)])
def test_save_does_not_replace_the_base_of_its_adapter(tiny, tmp_path, name, with_text):
    model = mtmd.load_model(tiny("smolvlm")[0])
    model.save(tmp_path / name, with_text=with_text)
    save_random_adapter(model, tmp_path / "lora", target_modules=["qkv"])
    with pytest.raises(mtmd.CheckpointError, match="this run reads it"):
        mtmd.load_model(tmp_path / name, lora=tmp_path / "lora").save(tmp_path / name, with_text=with_text)


@pytest.mark.parametrize("has_record", [True, False])
def test_training_resumes_in_place(saved, has_record):
    if not has_record:
        remove_file_record(saved)
    model = mtmd.load_model(saved)
    for _ in range(2):
        model.projector.down.weight.data.mul_(2)
        model.save(saved, with_text=True)
        assert relative_error(load_and_encode(saved), encode_with_model(model)) < 1e-4


def test_save_over_another_model_equals_a_fresh_save(saved, other_model, tmp_path):
    other_model.save(saved, with_text=True)
    other_model.save(tmp_path / "fresh", with_text=True)
    assert read_files(saved).keys() == read_files(tmp_path / "fresh").keys()


@pytest.mark.parametrize("name", ["notes.txt", "train_config.json", "model_backup.safetensors"])
def test_user_file_survives_saves(saved, other_model, name):
    shutil.copy(saved / "model.safetensors", saved / name)
    expected = (saved / name).read_bytes()
    mtmd.load_model(saved).save(saved, with_text=True)
    other_model.save(saved, with_text=True)
    assert (saved / name).read_bytes() == expected


@pytest.mark.parametrize("name", ["chat_template.json", "tokenizer_config.json"])
def test_edited_file_is_rejected_by_name(saved, other_model, name):
    (saved / name).write_text("{}")
    expected = read_files(saved)
    with pytest.raises(mtmd.CheckpointError, match=f"{name}: not replaced"):
        other_model.save(saved, with_text=True)
    assert read_files(saved) == expected


def test_unrecorded_stale_file_is_rejected_by_name(saved, other_model):
    remove_file_record(saved)
    with pytest.raises(mtmd.CheckpointError, match=r"chat_template\.json: not replaced"):
        other_model.save(saved, with_text=True)
    (saved / "chat_template.json").unlink()
    other_model.save(saved, with_text=True)


def test_full_model_save_includes_and_removes_the_audio_tokenizer(hearing_mimo, other_model, tmp_path):
    mtmd.load_model(hearing_mimo).save(tmp_path, with_text=True)
    assert read_files(tmp_path / "audio_tokenizer") == read_files(hearing_mimo / "audio_tokenizer")
    other_model.save(tmp_path, with_text=True)
    assert not (tmp_path / "audio_tokenizer").exists()


def test_tower_with_edited_preprocessor_is_saved_in_place(other_model, tmp_path):
    other_model.save(tmp_path)
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0.25] * 3}))
    mtmd.load_model(tmp_path).save(tmp_path)
    assert mtmd.load(tmp_path).config.rounded() != other_model.config.rounded()


@pytest.fixture
def sharded(tiny, tmp_path):
    """A sharded save, and a model that was loaded from it and differs from it in every tower tensor."""
    source, original = tiny("smolvlm")
    shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    original.save_pretrained(tmp_path / "source", max_shard_size="300kB")
    mtmd.load_model(tmp_path / "source").save(tmp_path / "saved", with_text=True)
    model = mtmd.load_model(tmp_path / "saved")
    for parameter in model.parameters():
        parameter.data.add_(1)
    return tmp_path / "saved", model


def read_weights(directory):
    return {
        (name, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for shard in directory.glob("*.safetensors")
        for name, tensor in load_file(shard).items()
    }


def test_kill_at_any_step_leaves_the_old_or_the_new_model(sharded, tmp_path, monkeypatch):
    """A copy of the directory before each rename or deletion is what a kill at that point leaves."""
    directory, model = sharded
    states, counter, old_weights = [], itertools.count(), read_weights(directory)

    def copy_state_before(operation):
        def run(*args, **kwargs):
            states.append(shutil.copytree(directory, tmp_path / f"state-{next(counter)}"))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copy_state_before(getattr(os, name)))
        model.save(directory, with_text=True)
    new_weights = read_weights(directory)
    assert len(states) > 10
    for index, state in enumerate(states):
        weights = read_weights(state)
        assert weights <= old_weights or weights <= new_weights
        if (state / "config.json").exists():
            assert weights in (old_weights, new_weights)
        if index % 2:
            mtmd.load_model(state)
        else:
            model.save(state, with_text=True)
        assert read_weights(state) in (old_weights, new_weights)
        assert not (state / PENDING_DIRECTORY).exists()


def test_keyboard_interrupt_completes_the_replacement(sharded, monkeypatch):
    directory, model = sharded

    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        model.save(directory, with_text=True)
    assert not (directory / PENDING_DIRECTORY).exists()
    assert relative_error(load_and_encode(directory), encode_with_model(model)) < 1e-4


def test_pending_save_cannot_delete_outside_its_directory(saved, tmp_path):
    (tmp_path / "outside.txt").write_text("mine")
    (saved / PENDING_DIRECTORY).mkdir()
    (saved / PENDING_DIRECTORY / ".delete.json").write_text('["../outside.txt"]')
    with pytest.raises(mtmd.CheckpointError, match="outside"):
        mtmd.load(saved)
    assert (tmp_path / "outside.txt").exists()


@needs("peft")
@pytest.mark.parametrize("has_mtmd_names", [True, False])
def test_default_mmproj_keeps_merged_weights_exact(shell, tiny, tmp_path, has_mtmd_names):
    source, original = tiny("smolvlm")
    base, target = (mtmd.load_model(source), "up") if has_mtmd_names else (original, "fc1")
    save_random_adapter(base, tmp_path / "lora", target_modules=[target])
    shell("mtmd", "convert", source, "--lora", tmp_path / "lora", "-o", tmp_path / "merged.gguf")
    expected = mtmd.load_model(source, lora=tmp_path / "lora").tower.blocks[0].mlp.up.weight
    assert mtmd.load_model(tmp_path / "merged.gguf").tower.blocks[0].mlp.up.weight.equal(expected)

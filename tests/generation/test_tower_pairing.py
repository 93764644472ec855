"""Pairing a GGUF text model with a tower of the same width."""

import pytest

import mtmd
from tests.support import TALL, needs
from tests.tools import make_mimo_text, tiny_ggufs, tiny_models

pytestmark = needs("llama_cpp")


@pytest.fixture
def mimo_text_path(tmp_path):
    make_mimo_text.write(path := tmp_path / "text.gguf", tiny_models.WIDTH)
    return path


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "internvl"])
def test_mismatched_vocabulary_is_rejected(shell, tiny, tmp_path, mimo_text_path, family):
    mtmd.load(tiny(family)[0]).save_gguf(mmproj_path := tmp_path / "mmproj.gguf")
    code, _, stderr = shell("mtmd-cli", TALL, "Hi", "-m", mimo_text_path, "-mm", mmproj_path, "-n", 1)
    assert code == 1
    assert f"is not the text model of the {family} tower" in stderr


def test_mismatched_rope_is_rejected(tiny, tmp_path):
    path = tiny_ggufs.write(tiny("qwen25vl")[1], tmp_path / "text.gguf", None)
    with pytest.raises(mtmd.CheckpointError, match="3-axis M-RoPE"):
        mtmd.load_chat(path, mmproj=tiny("lightonocr")[0])


def test_loaded_encoder_pairs_with_any_text_model(tiny, mimo_text_path):
    chat = mtmd.load_chat(mimo_text_path, mmproj=mtmd.load(tiny("gemma3")[0]))
    assert chat.generate("Hi", TALL, max_new_tokens=2).completion_tokens == 2


def test_text_only_model_accepts_any_tower(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(make_mimo_text, "SPECIAL", ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    make_mimo_text.write(path := tmp_path / "text.gguf", tiny_models.WIDTH)
    with pytest.warns(UserWarning, match="lacks the image token"):
        chat = mtmd.load_chat(path, mmproj=tiny("gemma3")[0])
    assert chat.generate("Hi", TALL, max_new_tokens=2).completion_tokens == 2

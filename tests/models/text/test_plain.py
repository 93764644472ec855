"""The plain decoder against transformers, and which checkpoints it takes."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mtmd
from mtmd.models.text.config import DecoderConfig
from tests.support import SUITES, TALL, WIDE, build_prompt_tokens, needs_native, needs_suites, relative_error
from tests.tools import oracle, tiny_models

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
TEXT_MODELS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "granite": ("granite", GRANITE | {"logits_scaling": 2.0, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 2}),
}
SEEING = "qwen2vl", "qwen25vl", "qwen3vl", "paddleocr", "smolvlm", "lightonocr", "internvl", "llava"
STORY = "".join(f"{number} sheep. " for number in range(30))  # several pages of the cache, and two chunks


def text_model(name, folder):
    kind, changes = TEXT_MODELS[name]
    return tiny_models.text_only(kind, folder, **changes)


def load(folder, **options):
    return mtmd.load_chat(folder, **{"text_backend": "native", "chat_template": "chatml"} | options)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model_equals_transformers(name, tmp_path):
    model, chat = text_model(name, tmp_path), load(tmp_path, precision="float32")
    _, tokens, logits = oracle.our_greedy(chat, 8, STORY)
    expected = oracle.greedy(model, len(tokens), input_ids=torch.tensor([build_prompt_tokens(chat, STORY)]))
    assert tokens == expected[0]
    assert relative_error(logits, expected[1]) < 1e-5


@pytest.mark.parametrize("name", SEEING)
def test_pictures_are_read_as_in_transformers(name, tiny):
    folder, model = tiny(name)
    chat = mtmd.load_chat(folder, text_backend="native", precision="float32")
    _, tokens, logits = oracle.our_greedy(chat, 8, "Compare them.", [WIDE, TALL])
    expected = oracle.greedy(model, 8, **oracle.inputs(model, chat, "Compare them.", [WIDE, TALL]))
    assert tokens == expected[0]
    assert relative_error(logits, expected[1]) < 1e-4


@needs_suites
@pytest.mark.parametrize(
    "name",
    [
        "Qwen--Qwen2-VL-2B-Instruct",
        "Qwen--Qwen2.5-VL-3B-Instruct",
        "Qwen--Qwen3-VL-4B-Instruct",
        "llava-hf--llava-1.5-7b-hf",
    ],
)
def test_a_published_config_is_read_as_in_transformers(name):
    folder = SUITES / "published" / name
    ours = DecoderConfig.read(json.loads((folder / "config.json").read_text()))
    theirs = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(theirs)
    block, layer = ours.block, model.layers[0]
    assert ours.num_layers == len(model.layers)
    assert (ours.vocab_size, block.width) == model.embed_tokens.weight.shape
    assert (ours.context, block.eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert block.heads * block.head_size == layer.self_attn.q_proj.out_features
    assert block.kv_heads * block.head_size == layer.self_attn.k_proj.out_features
    assert block.qkv_bias == (layer.self_attn.q_proj.bias is not None)
    assert block.ffn_width == layer.mlp.up_proj.out_features
    np.testing.assert_allclose(ours.rope.frequencies, type(model.rotary_emb)(theirs).inv_freq, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("deepseek_v3", {}, "model_type='deepseek_v3'"),
        ("mistral", {"sliding_window": 16}, "sliding_window is not supported"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window is not supported"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
    ],
)
def test_what_it_would_compute_wrongly_goes_to_transformers(kind, changes, cause, tmp_path):
    tiny_models.text_only(kind, tmp_path, **changes)
    assert load(tmp_path, text_backend="auto").text_backend == "transformers"
    with pytest.raises(mtmd.CheckpointError, match=f"the native back end cannot run it: .*{cause}.*auto"):
        load(tmp_path)


@needs_native
def test_it_is_the_default_and_transformers_can_be_asked_for(tiny, shell):
    folder = tiny("smolvlm")[0]
    assert mtmd.load_chat(folder).text_backend == "native"
    assert mtmd.load_chat(folder, text_backend="transformers").text_backend == "transformers"
    code, _, error = shell("mtmd-cli", WIDE, "What?", "-m", folder, "--text-backend", "llama.cpp")
    assert code == 1
    assert re.search("it is not a GGUF file.*--text-backend auto", error)


def test_a_gguf_file_is_for_llama_cpp_alone(text_gguf):
    with pytest.raises(mtmd.CheckpointError, match="the native back end cannot run it: it is a GGUF file"):
        load(text_gguf)
    with pytest.raises(mtmd.CheckpointError, match="text_backend must be one of auto, native"):
        load(text_gguf, text_backend="vllm")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "is missing"),
        ("model.layers.1.self_attn.k_proj.weight", torch.ones(31, 64), r"is \[31, 64\], but"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(32, 64, dtype=torch.int8), "is I8"),
        ("model.layers.1.self_attn.o_proj.bias", torch.ones(64), "is not used"),
        ("model.layers.3.mlp.up_proj.weight", torch.ones(32, 64), "is not used"),
    ],
)
def test_weights_that_do_not_fit_the_settings_are_refused_at_once(name, tensor, cause, tmp_path):
    text_model("llama", source := tmp_path / "source")
    tensors = load_file(source / "model.safetensors") | {name: tensor}
    folder = shutil.copytree(source, tmp_path / "changed")
    save_file(
        {key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors"
    )
    with pytest.raises(mtmd.CheckpointError, match=f"{name} {cause}"):
        load(folder)

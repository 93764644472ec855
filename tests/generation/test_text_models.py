"""Compares text models that have no mtmd-specific code with each backend's own generation loop."""

import pytest
import torch
from transformers import AutoTokenizer

import mtmd
from tests.support import TALL, build_prompt_tokens, needs, relative_error
from tests.tools import make_mimo_text, oracle, tiny_ggufs, tiny_models

LONG_PROMPT = "The quick brown fox jumps over the lazy dog. " * 4  # past MiMo's window of 128 tokens
TEMPLATE = tiny_models.template(tiny_models.QWEN_PICTURE)


def create_transformers_model(model_type, directory):
    model = tiny_models.text_only(model_type, directory)
    return directory, lambda tokens: oracle.greedy(model, 10, input_ids=torch.tensor([tokens]))[0]


def create_gguf_model(model_type, directory):
    import llama_cpp

    path, base_type = directory / "text.gguf", {"bailingmoe": "minimax_m2"}.get(model_type, model_type)
    if model_type == "mimo_v2_flash":
        make_mimo_text.write(path)
    else:
        model = tiny_models.text_only(base_type, directory / "original")
        tiny_ggufs.write(
            model,
            path,
            None if model_type == "llama" else TEMPLATE,
            None if base_type == model_type else model_type,
        )

    def generate_reference(tokens):
        llama = llama_cpp.Llama(str(path), n_ctx=1024, verbose=False, n_threads=1, n_threads_batch=1)
        return [token for _, token in zip(range(10), llama.generate(tokens, temp=0), strict=False)]

    return path, generate_reference


MODEL_TYPES = ["mimo_v2_flash", "minimax_m2", "deepseek_v3", "llama", "qwen3_5_text"]


@pytest.mark.parametrize(
    ("create_model", "model_type"),
    [(create_transformers_model, model_type) for model_type in MODEL_TYPES]
    + [
        pytest.param(create_gguf_model, model_type, marks=needs("llama_cpp"))
        for model_type in [*MODEL_TYPES, "bailingmoe"]
    ],
)
def test_greedy_tokens_match_backend(tmp_path, create_model, model_type):
    source, generate_reference = create_model(model_type, tmp_path)
    chat = mtmd.load_chat(source, precision="float32", flash_attention=False)
    first = [{"role": "user", "content": LONG_PROMPT}]
    answer = {"role": "assistant", "content": chat.generate(first, max_new_tokens=10).text}
    # The first prompt extends the cached conversation, and the others truncate the cache.
    for messages in ([*first, answer, {"role": "user", "content": "More"}], first, f"{LONG_PROMPT[:150]}?"):
        assert oracle.our_greedy(chat, 10, messages)[1] == generate_reference(
            build_prompt_tokens(chat, messages)
        )


def test_model_without_template_continues_text(shell, tmp_path):
    directory, generate_reference = create_transformers_model("llama", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    code, stdout, _ = shell(
        "mtmd-cli", "-m", directory, "-p", "def f(", "--temp", 0, "-n", 10, "--precision", "float32"
    )
    assert code == 0
    assert stdout == tokenizer.decode(generate_reference(tokenizer.encode("def f("))) + "\n"


def test_mimovl_embeddings_feed_transformers_model(shell, tiny_gguf, encoder, tmp_path):
    model = tiny_models.text_only("mimo_v2_flash", directory := tmp_path / "text", hidden_size=encoder.width)
    chat, embedding = mtmd.load_chat(directory, mmproj=encoder, precision="float32"), encoder.encode(TALL)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    text_parts = (
        "<|im_start|>user\n<|vision_start|>",
        f"<|vision_end|>{LONG_PROMPT}<|im_end|>\n<|im_start|>assistant\n",
    )
    before, after = (
        model.get_input_embeddings()(torch.tensor(tokenizer.encode(text))) for text in text_parts
    )
    tokens, logits = oracle.greedy(
        model, 10, inputs_embeds=torch.cat([before, embedding.values, after])[None]
    )
    assert relative_error(oracle.our_greedy(chat, 10, LONG_PROMPT, TALL)[2], logits) < 1e-4

    embedding.save(embedding_path := tmp_path / "tall.safetensors")
    flags = "-m", directory, "-p", LONG_PROMPT, "--temp", 0, "-n", 10, "--precision", "float32"
    for arguments in ((TALL, "--mmproj", tiny_gguf), (embedding_path,)):
        code, stdout, _ = shell("mtmd-cli", *arguments, *flags)
        assert code == 0
        assert stdout == tokenizer.decode(tokens) + "\n"


@needs("llama_cpp")
def test_split_gguf_loads_from_any_shard(tmp_path):
    model = tiny_models.text_only("llama", tmp_path / "original")
    tiny_ggufs.write(model, tmp_path / "split.gguf", TEMPLATE, split_max_tensors=12)
    unsplit = mtmd.load_chat(tiny_ggufs.write(model, tmp_path / "whole.gguf", TEMPLATE))
    first, second, third = sorted(tmp_path.glob("split-*.gguf"))
    for part in (first, second):
        assert mtmd.load_chat(part).generate("Hi", max_new_tokens=8) == unsplit.generate(
            "Hi", max_new_tokens=8
        )
    third.unlink()
    with pytest.raises(mtmd.CheckpointError, match=f"{third.name} is missing"):
        mtmd.load_chat(first)


@needs("llama_cpp")
@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        (["-fa", "off", "-ngl", "0"], ["flash_attn = disabled", "K (f16)"]),
        (["-fa", "on", "-ctk", "q8_0", "-ctv", "q4_0"], ["flash_attn = enabled", "K (q8_0)", "V (q4_0)"]),
    ],
)
def test_flags_are_passed_to_llama_cpp(shell, tmp_path, caplog, flags, logged):
    text = tiny_ggufs.write(tiny_models.text_only("llama", tmp_path), tmp_path / "text.gguf", TEMPLATE)
    with caplog.at_level("DEBUG", "mtmd.llama"):
        assert shell("mtmd-cli", "-m", text, "-p", "Hi", "-n", 2, *flags)[0] == 0
    for line in logged:
        assert line in " ".join(caplog.text.split())


@needs("llama_cpp")
def test_flags_rejected_by_llama_cpp_print_one_line(shell, text_gguf):
    code, _, stderr = shell("mtmd-cli", "-m", text_gguf, "-p", "Hi", "-fa", "off", "-ctv", "q8_0")
    assert code == 1
    assert stderr.count("\n") == 1
    assert "flash" in stderr

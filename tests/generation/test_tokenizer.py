"""Compares the tokenizer loaded from a checkpoint's files with transformers' tokenizer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from llguidance.hf import from_tokenizer
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import mtmd
from mtmd.checkpoint.formats.repository import LocalRepository
from mtmd.generation.backends.interface import BackendOptions
from mtmd.generation.backends.transformers_loading import TextCheckpoint
from mtmd.generation.tokenizer import HfTokenizer, get_backend_tokenizer, load_tokenizer
from tests.tools import tiny_models

TEXTS = (
    *(
        "",
        " ",
        "  two  spaces ",
        "eBay's I'LL\r\n\n\tgo",
        "in 2024,  12345.6   7",
        "cafe\u0301 café 猫 🙂\x00",
    ),
    *("<s>a</s> b <s> c", "<|im_start|>user\n<image> x<|im_end|><|endoftext|>", "a <new> b<more><pad> <old>"),
)
ADDED_TOKEN = {"content": "<new>", "lstrip": True, "normalized": True, "special": False}
SETTINGS = {
    "bare": {},
    "named": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": None, "image_token": "<image>"},
    "spaced": {"add_prefix_space": True, "legacy": True, "add_eos_token": True, "bos_token": "<s>"},
    "unspaced": {"add_prefix_space": False, "extra_special_tokens": {"new_token": "<new>"}},
    "listed": {
        "added_tokens_decoder": {"0": {"content": "<s>", "special": True}, "900": ADDED_TOKEN},
        "additional_special_tokens": ["<new>", "<more>"],
        "pad_token": {"__type": "AddedToken", "content": "<pad>", "rstrip": True},
    },
}


def assert_same_tokens(directory, **options):
    actual = load_tokenizer(LocalRepository(directory))
    reference = transformers.AutoTokenizer.from_pretrained(directory, **options)
    assert actual.template_variables == reference.special_tokens_map
    assert actual.special == {
        token.content for token in reference.added_tokens_decoder.values() if token.special
    }
    assert actual.suffix_tokens == [
        token for token in reference.encode("") if token != reference.bos_token_id
    ]
    assert reference.eos_token_id is None or actual.is_eos(reference.eos_token_id)
    for text in TEXTS:
        for special in (True, False):
            tokens = reference.encode(text, add_special_tokens=False, split_special_tokens=not special)
            assert actual.tokenize(text, special=special) == tokens
            for part in (tokens, tokens[1:-2], [*tokens, len(reference) + 5]):
                assert actual.detokenize(part) == reference.decode(part, clean_up_tokenization_spaces=False)
    return actual, reference


def write_tokenizer(directory, model_type, *, is_byte_level=True, config=None, **settings):
    """Write a tokenizer whose pipeline matches no class in transformers."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.normalizer = normalizers.Prepend(" " if is_byte_level else "▁")
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(use_regex=False) if is_byte_level else pre_tokenizers.Metaspace()
    )
    tokenizer.decoder = decoders.ByteLevel() if is_byte_level else decoders.Metaspace()
    tokenizer.train_from_iterator(
        TEXTS, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "config.json").write_text(json.dumps({"model_type": model_type} | (config or {})))
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    legacy = {"sep_token": "<old>", "additional_special_tokens": ["<more>"]}
    (directory / "special_tokens_map.json").write_text(json.dumps(legacy))
    return directory


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_declared_class_rebuilds_pipeline_and_settings_add_tokens(tmp_path, declared, settings):
    is_byte_level = "Llama" not in declared
    write_tokenizer(
        tmp_path, "llama", is_byte_level=is_byte_level, tokenizer_class=declared, **SETTINGS[settings]
    )
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("settings", SETTINGS)
def test_settings_add_tokens_to_a_stored_pipeline(tmp_path, settings):
    assert_same_tokens(write_tokenizer(tmp_path, "granite", **SETTINGS[settings]))


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "smollm3", "mistral", "ministral", "ministral3", "granite", "qwen2", "qwen3", "idefics3"),
        *("smolvlm", "llava", "llava_next", "mistral3", "lighton_ocr", "internvl"),
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "paddleocr_vl"),
    ],
)
def test_model_type_selects_class(tmp_path, model_type):
    for declared in (
        None,
        "GPT2Tokenizer",
        "LlamaTokenizer",
        "Qwen2TokenizerFast",
        "PreTrainedTokenizerFast",
    ):
        assert_same_tokens(write_tokenizer(tmp_path, model_type, tokenizer_class=declared))


@pytest.mark.parametrize(("version", "count"), [("4.50.0", 2), ("5.0.0.dev0", 2), ("5.0.0", 1)])
def test_mistral_regex_is_fixed_before_version_5(tmp_path, version, count):
    write_tokenizer(tmp_path, "mistral", config={"transformers_version": version})
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "ay", "Bay", "eBay", *map("x{}".format, range(100_000))]
    merges = [("a", "y"), ("B", "ay"), ("e", "Bay")]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    actual, _ = assert_same_tokens(tmp_path, fix_mistral_regex=True)
    assert len(actual.tokenize("eBay", special=False)) == count


@pytest.mark.parametrize("has_generation_config", [True, False])
@pytest.mark.parametrize("name", ["llama", "smolvlm", "qwen3vl", "internvl", "lightonocr"])
def test_native_and_transformers_backends_have_equal_tokenizers(tmp_path, name, has_generation_config):
    tiny_models.text_only(name, tmp_path) if name == "llama" else tiny_models.SEEING[name](tmp_path)
    with tiny_models.editing(tmp_path) as config:
        config.get("text_config", config)["eos_token_id"] = [5, 6]
    with tiny_models.editing(tmp_path, "generation_config.json") as config:
        config["eos_token_id"] = 7
    if not has_generation_config:
        (tmp_path / "generation_config.json").unlink()
    actual, _ = assert_same_tokens(tmp_path)
    reference = TextCheckpoint(LocalRepository(tmp_path)).load(BackendOptions()).tokenizer
    assert actual.template == reference.template
    assert actual.start == reference.start
    assert actual._eos_tokens == reference._eos_tokens
    assert actual.is_eos(6) != has_generation_config
    assert actual.is_eos(7) == has_generation_config


@pytest.mark.parametrize(
    ("config", "template", "start"),
    [({}, None, 0), ({}, "{{ x }}", None), ({"vision_config": {}}, "{{ x }}", 0)],
)
def test_bos_token_is_left_to_text_model_template(tmp_path, config, template, start):
    write_tokenizer(tmp_path, "llava", config=config, bos_token="<s>", chat_template=template)
    tokenizer = load_tokenizer(LocalRepository(tmp_path))
    assert tokenizer.template == template
    assert tokenizer.start == start


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "{", "damaged"),
        ("tokenizer_config.json", '{"added_tokens_decoder": 3}', "damaged"),
        ("tokenizer_config.json", '{"tokenizer_class": "CodeLlamaTokenizer"}', "CodeLlamaTokenizer"),
        ("config.json", '{"model_type": "gemma3"}', "gemma3"),
        ("added_tokens.json", '{"<other>": 999}', "added tokens"),
    ],
)
def test_unsupported_or_corrupt_files_are_rejected(tmp_path, file, content, message):
    path = write_tokenizer(tmp_path, "llama") / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(mtmd.CheckpointError, match=message):
        load_tokenizer(LocalRepository(tmp_path))


def test_pure_python_tokenizer_is_supported():
    tokenizer = transformers.ByT5Tokenizer()
    actual = HfTokenizer(
        get_backend_tokenizer(tokenizer), tokenizer.special_tokens_map, None, 9, has_processor=False
    )
    assert len(actual.tokenize("é</s>", special=True)) == 3
    assert len(actual.tokenize("é</s>", special=False)) == 6
    assert actual.detokenize(actual.tokenize("é .</s>", special=True)) == "é .</s>"
    assert actual.is_eos(tokenizer.eos_token_id)
    with pytest.raises(mtmd.PromptError, match="no schemas"):
        _ = actual.grammar_tokenizer


def test_load_tokenizer_does_not_import_transformers(tmp_path):
    tiny_models.text_only("llama", tmp_path)
    code = (
        "import sys, pathlib; from mtmd.checkpoint.formats.repository import LocalRepository\n"
        "from mtmd.generation.tokenizer import load_tokenizer\n"
        "load_tokenizer(LocalRepository(pathlib.Path(sys.argv[1]))).grammar_tokenizer\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "ibm-granite/granite-docling-258M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_tokenizers(name):
    directory = Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt"]))
    actual, reference = assert_same_tokens(directory)
    template_path = directory / "chat_template.json"
    template = json.loads(template_path.read_text())["chat_template"] if template_path.exists() else None
    assert actual.template == (template or reference.chat_template)
    expected = from_tokenizer(reference, eos_token=sorted(actual._eos_tokens))
    all_tokens = list(range(expected.vocab_size))
    assert actual.grammar_tokenizer.decode_bytes(all_tokens) == expected.decode_bytes(all_tokens)
    assert actual.grammar_tokenizer.tokenize_str("".join(TEXTS)) == expected.tokenize_str("".join(TEXTS))

"""Saving a fine-tuned tower in its full model, and merging adapters, against transformers and PEFT."""

import json
import os
import pickle
import shutil
import stat

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import mtmd
from tests.checkpoint.helpers import encode_with_model, load_and_encode, save_random_adapter, train_model
from tests.support import TALL, WIDE, needs, relative_error
from tests.tools import oracle
from tests.tools.tiny_models import SEEING

QUESTION = [{"role": "user", "content": "<__media__>What?"}]


@pytest.mark.parametrize("name", [name for name in SEEING if name != "kimivl"])
def test_transformers_loads_full_model_and_rejects_tower_only_save(tiny, tmp_path, name):
    (directory, original), model = tiny(name), mtmd.load_model(tiny(name)[0])
    train_model(model, steps=1)
    model.save(tmp_path)
    with pytest.raises(ValueError, match="with_text=True"):
        type(original).from_pretrained(tmp_path)
    with pytest.raises(mtmd.CheckpointError, match=r"a saved tower.*mmproj="):
        mtmd.load_chat(tmp_path)
    model.save(tmp_path, with_text=True)
    reloaded, report = type(original).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert (
        relative_error(
            oracle.embeddings(reloaded, model.preprocess(TALL), model.config), encode_with_model(model)
        )
        < 1e-4
    )
    torch.testing.assert_close(reloaded.get_decoder().state_dict(), original.get_decoder().state_dict())
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in directory.iterdir()}
    assert relative_error(load_and_encode(tmp_path), encode_with_model(model)) < 1e-4


def test_fine_tuned_siglip_encodes_text(tiny, tmp_path):
    model = mtmd.load_model(directory := tiny("siglip")[0])
    train_model(model)
    model.save(tmp_path / "alone")
    with pytest.raises(mtmd.Error, match="with_text=True"):
        mtmd.load_retriever(tmp_path / "alone").encode_text(["a cat"])
    with pytest.raises(ValueError, match="with_text=True"):
        transformers.AutoModel.from_pretrained(tmp_path / "alone")
    _, report = transformers.SiglipVisionModel.from_pretrained(tmp_path / "alone", output_loading_info=True)
    assert not report["missing_keys"]
    model.save(tmp_path / "whole", with_text=True)
    tuned, base = (mtmd.load_retriever(item, precision="float32") for item in (tmp_path / "whole", directory))
    assert tuned.encode_text(["a cat"]).equal(base.encode_text(["a cat"]))
    assert relative_error(tuned.encode_media([TALL]), base.encode_media([TALL])) > 0.01


def test_full_model_save_shards_permissions_and_replacement(tiny, tiny_gguf, tmp_path):
    directory, original = tiny("smolvlm")
    shutil.copytree(
        directory, sharded := tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors")
    )
    original.save_pretrained(sharded, max_shard_size="300kB")
    old_umask = os.umask(0o027)
    try:
        mtmd.load_model(sharded).save(saved := tmp_path / "saved", with_text=True)
        (model := mtmd.load_model(directory)).save(tower_only := tmp_path / "alone")
    finally:
        os.umask(old_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (*saved.iterdir(), *tower_only.iterdir())} == {
        0o640
    }
    assert len(list(saved.glob("*.safetensors"))) > 2
    actual, expected = (
        mtmd.load_chat(path).generate("Hi", TALL, max_new_tokens=6) for path in (saved, directory)
    )
    assert actual.text == expected.text
    model.save(saved, with_text=True)
    assert [path.name for path in saved.glob("model*")] == ["model.safetensors"]
    shutil.copytree(saved, resaved := tmp_path / "resaved")
    type(original).from_pretrained(saved).save_pretrained(resaved)
    (user_directory := tmp_path / "mine").mkdir()
    (user_directory / "tokenizer.json").write_text("mine")
    for target, with_text in ((saved, False), (sharded, True), (resaved, True), (user_directory, True)):
        with pytest.raises(mtmd.CheckpointError, match="not replaced"):
            model.save(target, with_text=with_text)
    for source in (tower_only, tiny_gguf):
        with pytest.raises(mtmd.CheckpointError, match="no text model"):
            mtmd.load_model(source).save(tmp_path / "new", with_text=True)


@needs("peft")
@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        ("smolvlm", "native", {"use_dora": True}),
        ("smolvlm", "transformers", {"target_modules": ["embed_tokens", "q_proj", "patch_embedding"]}),
        (
            "qwen25vl",
            "native",
            {"use_rslora": True, "rank_pattern": {"qkv": 4}, "alpha_pattern": {"k_proj": 9}},
        ),
        ("qwen3vl", "transformers", {"bias": "all", "modules_to_save": ["lm_head"]}),
        ("llava", "native", {}),
        ("gemma3", "transformers", {}),
        ("paddleocr", "transformers", {}),
        ("internvl", "transformers", {}),
    ],
)
def test_transformers_adapter_generates_as_peft(shell, tiny, tmp_path, name, backend, settings):
    directory, original = tiny(name)
    merged = save_random_adapter(
        original, lora := tmp_path / "lora", **{"target_modules": "all-linear"} | settings
    )
    assert shell("mtmd", "convert", directory, "--lora", lora, "-o", f"{tmp_path}/merged/")[0] == 0
    for source, adapter in ((directory, lora), (tmp_path / "merged", None)):
        chat = mtmd.load_chat(source, lora=adapter, precision="float32", text_backend=backend)
        inputs = oracle.inputs(merged, chat, QUESTION, [WIDE])
        _, tokens, logits = oracle.our_greedy(chat, 6, QUESTION, [WIDE])
        expected, expected_logits = oracle.greedy(merged, 6, **inputs)
        assert tokens == expected
        assert relative_error(logits, expected_logits) < 1e-3
        assert relative_error(logits, oracle.greedy(original, 6, **inputs)[1]) > 1e-3


@needs("peft")
def test_mtmd_adapter_applies_to_both_formats(shell, tiny, tmp_path):
    model = mtmd.load_model(directory := tiny("smolvlm")[0])
    model.save(gguf := tmp_path / "base.gguf")
    merged = save_random_adapter(
        model, lora := tmp_path / "lora", target_modules=["qkv", "proj"], modules_to_save=["projector"]
    )
    assert (
        shell("mtmd", "convert", gguf, "--lora", lora, "-o", tmp_path / "merged.gguf", "--type", "f32")[0]
        == 0
    )
    encoders = [mtmd.load(item, lora=lora, precision="float32") for item in (directory, gguf)]
    encoders += [
        mtmd.load_chat(directory, mmproj=item, lora=lora, precision="float32").encoder
        for item in (None, gguf)
    ]
    results = [item.encode(TALL) for item in encoders]
    for result in (
        *results,
        load_and_encode(tmp_path / "merged.gguf"),
        encode_with_model(mtmd.load_model(directory, lora=lora)),
    ):
        assert relative_error(result, encode_with_model(merged)) < 1e-4
        assert relative_error(result, encode_with_model(model)) > 1e-4


@needs("peft")
def test_index_and_answers_record_their_adapter(shell, tiny, tmp_path):
    directory, original = tiny("siglip")
    merged = save_random_adapter(original.model, lora := tmp_path / "lora", target_modules=["q_proj", "fc1"])
    merged.save_pretrained(merged_directory := shutil.copytree(directory, tmp_path / "merged"))
    expected = mtmd.load_retriever(merged_directory, precision="float32")
    index = tmp_path / "index"
    shell("mtmd", "embed", TALL, "-m", directory, "--lora", lora, "-o", index, "--precision", "float32")
    [hit] = json.loads(shell("mtmd", "search", index, "a cat", "--json")[1])
    assert hit["score"] == pytest.approx(
        float(expected.encode_text(["a cat"]) @ expected.encode_media([TALL]).T), abs=1e-4
    )
    assert "1 stored" in shell("mtmd", "embed", WIDE, "-m", directory, "-o", index)[2]

    directory, original = tiny("smolvlm")
    save_random_adapter(original, lora := tmp_path / "text", target_modules=["o_proj"])
    command = "mtmd", "ask", TALL, "-m", directory, "-p", "Hi", "-n", 1, "-o", tmp_path / "a.jsonl"
    assert shell(*command, "--lora", lora)[0] == 0
    assert "another model" in shell(*command)[2]
    with pytest.warns(UserWarning, match="only the text model"):
        mtmd.load(directory, lora=lora)
    assert (
        "which no mmproj holds"
        in shell("mtmd", "convert", directory, "--lora", lora, "-o", tmp_path / "a.gguf")[2]
    )


@needs("peft")
def test_inapplicable_adapter_is_rejected(tiny, tiny_gguf, tmp_path):
    directory, original = tiny("smolvlm")
    save_random_adapter(original, lora := tmp_path / "lora", target_modules="all-linear")
    save_random_adapter(
        mtmd.load_model(tiny("qwen25vl")[0]), mtmd_lora := tmp_path / "ours", target_modules=["down"]
    )
    for cause, load in {
        "which this model does not have": lambda: mtmd.load(tiny("qwen25vl")[0], lora=lora),
        "use the model that it was trained on": lambda: mtmd.load(directory, lora=mtmd_lora),
        "in safetensors": lambda: mtmd.load(tiny_gguf, lora=lora),
        "leave out mmproj=": lambda: mtmd.load_chat(directory, mmproj=directory, lora=lora),
        "no adapter_config.json": lambda: mtmd.load(directory, lora=directory),
        "this as lora=": lambda: mtmd.load_chat(lora),
    }.items():
        with pytest.raises(mtmd.CheckpointError, match=cause):
            load()
    settings = json.loads((file := lora / "adapter_config.json").read_text())
    for change, cause in (({"peft_type": "IA3"}, "only LORA"), ({"init_lora_weights": "pissa"}, "with PEFT")):
        file.write_text(json.dumps(settings | change))
        with pytest.raises(mtmd.CheckpointError, match=cause):
            mtmd.load(directory, lora=lora)


@needs("peft")
def test_gradient_checkpointing_is_enabled_through_peft_wrapper(tiny_folder):
    from peft import LoraConfig, get_peft_model

    model = pickle.loads(pickle.dumps(mtmd.load_model(tiny_folder)))
    (wrapped := get_peft_model(model, LoraConfig(target_modules=["qkv"]))).gradient_checkpointing_enable()
    calls = []
    model.tower.blocks[0].norm1.register_forward_pre_hook(lambda *_: calls.append(1))
    train_model(wrapped.train(), steps=1)
    assert len(calls) == 2


def test_patches_support_to_and_pin_memory(tiny_folder, monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    model = mtmd.load_model(tiny_folder)
    [batch] = DataLoader([model.preprocess(TALL)], collate_fn=list)
    moved = batch[0].to("meta", non_blocking=True)
    assert {item.device.type for item in vars(moved).values() if isinstance(item, torch.Tensor)} == {"meta"}
    as_float64 = batch[0].to(torch.float64)
    assert as_float64.pixels.dtype == torch.float64
    assert as_float64.positions.dtype == torch.int64
    assert model([as_float64]).embeddings[0].equal(encode_with_model(model))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # pinning needs a GPU
    assert pin_memory(batch)[0].column_order.is_meta


@needs("peft")
def test_tied_embeddings_and_adapter_directory_as_output_are_rejected(shell, tiny, tmp_path):
    directory, original = tiny("smolvlm")
    save_random_adapter(
        original, lora := tmp_path / "lora", target_modules=["q_proj"], modules_to_save=["embed_tokens"]
    )
    assert "would apply again" in shell("mtmd", "convert", directory, "--lora", lora, "-o", lora)[2]
    tensors = load_file(file := shutil.copytree(directory, tmp_path / "tied") / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if "lm_head" not in name}, file)
    with pytest.raises(mtmd.CheckpointError, match="tied in this model"):
        mtmd.load_chat(file.parent, lora=lora)


def test_full_model_saves_after_chdir(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny("siglip")[0])
    model = mtmd.load_model(".")
    monkeypatch.chdir(tmp_path)
    model.save("whole", with_text=True)
    assert len(mtmd.load_retriever("whole").encode_text(["a cat"])) == 1

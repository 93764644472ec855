"""A chat takes the embeddings of its own model, in any file form or tuned, and no other's."""

from dataclasses import replace

import pytest
import torch

import mtmd
from mtmd.embedding.lineage import are_related
from tests.support import GOLDEN, SMOLVLM, TALL, WIDE

DOCLING = "ibm-granite/granite-docling-258M"


def stored(encoder):
    return mtmd.Embedding.load(encoder.encode(TALL, max_tokens=64).to_bytes())


def test_a_tower_of_the_same_shape_is_refused_and_a_tuned_one_is_not(shell, tiny, tmp_path):
    folder = tiny("qwen3vl")[0]
    chat, model = mtmd.load_chat(folder), mtmd.load_model(folder)
    torch.manual_seed(0)
    for parameter in model.projector.parameters():  # further than any tuning would take it
        parameter.data.normal_(std=0.02)
    for name in ("tuned", "tuned.gguf", "other"):
        model.save(tmp_path / name)
    mtmd.load(folder).save_gguf(tmp_path / "small.gguf", type="q8_0")
    towers = [mtmd.load(tmp_path / name) for name in ("tuned", "tuned.gguf", "small.gguf")]
    for tower in (*towers, model.to_encoder()):
        assert chat.generate("Hi", stored(tower), max_new_tokens=1).completion_tokens == 1

    (tmp_path / "other/config.json").write_bytes((folder / "config.json").read_bytes())
    shell("mtmd", "embed", TALL, "-m", tmp_path / "other", "-o", tmp_path / "folder")
    for embedding in (stored(mtmd.load(tmp_path / "other")), mtmd.open_embeddings(tmp_path / "folder")[TALL]):
        with pytest.raises(mtmd.CheckpointError, match="from other, which is another model"):
            chat.generate("Hi", embedding)


def test_a_tower_that_others_have_tuned_or_quantised_passes(tiny_folder, tiny_gguf, tmp_path):
    torch.manual_seed(0)
    model = mtmd.load_model(tiny_folder)
    for parameter in model.parameters():
        parameter.data += parameter.data.std().nan_to_num() * 0.3 * torch.randn(parameter.shape)
    model.save(tmp_path)
    (tmp_path / "config.json").write_bytes((tiny_folder / "config.json").read_bytes())
    tuned, original = stored(mtmd.load(tmp_path)), stored(mtmd.load(tiny_gguf))
    assert tuned.lineage != original.lineage
    assert are_related("a", tuned.lineage, "b", original.lineage)


def test_version_3_opens_with_the_sketch_that_its_tower_gives(encoder):
    assert mtmd.Embedding.load(GOLDEN / "embedding-v3.safetensors").lineage == encoder.encode(WIDE).lineage


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_refuses_granite_doclings_embedding(smolvlm_chat):
    docling, own = stored(mtmd.load(DOCLING)), stored(smolvlm_chat.encoder)
    for embedding in (docling, replace(docling, lineage=None)):
        with pytest.raises(mtmd.CheckpointError, match=f"{DOCLING}, which is another model than {SMOLVLM}"):
            smolvlm_chat.generate("What is this?", embedding)
    for name in ("mmproj.gguf", "ggml-org/SmolVLM-256M-Instruct-GGUF:Q8_0"):
        assert smolvlm_chat.generate("Hi", replace(own, model=name, lineage=None), max_new_tokens=1).text

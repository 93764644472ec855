"""Embeddings in other engines' forms. transformers runs for real, on what its own tower would give."""

import base64
import io
import json

import pytest
import torch
import transformers

import mtmd
from mtmd.models.families import VLM_FAMILIES
from tests.support import CAT, SMOLVLM, TALL, WIDE, noise, relative_error
from tests.tools import oracle
from tests.tools.tiny_models import SEEING, TOKENS

PARTS = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
MESSAGES = [{"role": "user", "content": PARTS}]


@pytest.mark.parametrize("name", [name for name in SEEING if not name.startswith(("smolvlm", "kimivl"))])
def test_generate_gives_what_it_gives_from_pixels(tiny, name):
    (folder, model), pictures = tiny(name), [noise(230, 90), noise(70, 150, 1)]
    chat, tokenizer = (
        mtmd.load_chat(folder, precision="float32"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    embeddings = list(chat.encoder.encode_many(pictures))
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    # The tiny tokenizer spells most families' pad tokens in bytes.
    pad, known = VLM_FAMILIES[chat.encoder.config.family].pad, TOKENS[model.config.image_token_id]
    ids = torch.tensor([tokenizer.encode(mtmd.expand_prompt(text, embeddings).replace(pad, known))])

    tokens, logits = oracle.greedy(
        model, 6, input_ids=ids, **mtmd.to_transformers(embeddings, model=model, input_ids=ids)
    )
    expected, expected_logits = oracle.greedy(model, 6, **oracle.inputs(model, chat, MESSAGES, pictures))
    assert tokens == expected
    assert relative_error(logits, expected_logits) < 1e-4
    with pytest.raises(mtmd.PromptError, match="pad tokens"):
        mtmd.to_transformers(embeddings[0], model=model, input_ids=ids)


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm_sees_the_cat_in_transformers(smolvlm_chat):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    embedding = smolvlm_chat.encoder.encode(CAT, max_tokens=200)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What animal is this?"}]}
    text = mtmd.expand_prompt(processor.apply_chat_template([turn], add_generation_prompt=True), embedding)
    ids = processor.tokenizer(text, return_tensors="pt").input_ids
    output = model.generate(
        ids, **mtmd.to_transformers(embedding, model=model, input_ids=ids), max_new_tokens=12
    )
    answer = processor.decode(output[0, ids.shape[1] :], skip_special_tokens=True).strip()
    assert "cat" in answer.lower()
    assert answer == smolvlm_chat.generate("What animal is this?", embedding, max_new_tokens=12).text.strip()


@pytest.mark.parametrize("name", ["qwen25vl", "qwen3vl"])
def test_vllm_and_sglang_get_what_transformers_own_processor_and_tower_give(tiny, name):
    """Both engines define ready embeddings so, with DeepStack's features after the last block's."""
    (folder, model), pictures = tiny(name), [mtmd.read_image(WIDE), mtmd.read_image(TALL)]
    encoder = mtmd.load(folder, precision="float32")
    pictures = [picture.resize(encoder.encode(picture).resized_size) for picture in pictures]
    given = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    with torch.no_grad():
        output = model.model.visual(given.pixel_values, given.image_grid_thw)
    rows = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
    embeddings = list(encoder.encode_many(pictures))

    offline, [item] = mtmd.to_vllm(embeddings)["image"], mtmd.to_sglang(embeddings)
    parts = json.loads(json.dumps([mtmd.to_vllm_part(embedding) for embedding in embeddings]))
    assert (item["format"], parts[0]["type"]) == ("precomputed_embedding", "image_embeds")
    # vLLM's server decodes each field of each part, joins the rows and stacks the grids.
    sent = [
        join(
            [
                torch.load(io.BytesIO(base64.b64decode(p["image_embeds"][key])), weights_only=True)
                for p in parts
            ]
        )
        for key, join in (("image_embeds", torch.cat), ("image_grid_thw", torch.stack))
    ]
    for values, grids in (
        (offline["image_embeds"], offline["image_grid_thw"]),
        (item["feature"], item["image_grid_thw"]),
        sent,
    ):
        assert relative_error(values, rows) < 1e-4
        torch.testing.assert_close(grids, given.image_grid_thw)


def test_what_cannot_be_handed_over_is_refused(encoder, tiny):
    tiled = mtmd.load(tiny("smolvlm")[0]).encode(WIDE)
    for given in (encoder.encode(mtmd.Video([WIDE] * 2)), encoder.encode(WIDE).pooled(), tiled, [], WIDE):
        with pytest.raises(mtmd.PromptError):
            mtmd.to_vllm(given)
    with pytest.raises(mtmd.PromptError, match="0 times"):
        mtmd.expand_prompt("no picture", tiled)

"""A draft saves steps, and changes no reply."""

from functools import partial

import pytest

import mtmd
from mtmd.generation.proposer import NgramProposer
from tests.support import WIDE, needs, needs_native, record_batch_sizes
from tests.tools.serving import openai_client, question, serving

SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 12}}, "required": ["name"]}
SAMPLED = {"temperature": 1.5, "seed": 4}


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0])


def propose(tokens, max_count=9, free_count=0):
    return NgramProposer(tokens, []).propose_tokens(tokens, max_count, free_count)


def test_draft_is_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 8, 1, 2, 3, 4]
    assert propose(tokens) == [5, 6, 7]
    assert propose(tokens, max_count=1) == [5]
    assert propose([*tokens, 0]) == []


def test_prediction_is_found_at_once_and_again_after_a_difference():
    proposer = NgramProposer(prompt := [50, 51, 52, 53], list(range(1, 30)))
    assert proposer.propose_tokens(prompt, 9) == [1, 2, 3]
    assert proposer.propose_tokens([*prompt, 1, 2, 99, 4, 5, 6, 7], 9) == [8, 9, 10]


def test_free_tokens_are_proposed_after_a_match_of_one_token():
    tokens = [1, 2, 3, 4, 5, 9, 2]
    assert propose(tokens) == []
    assert propose(tokens, free_count=2) == [3, 4]
    assert propose(tokens, max_count=1, free_count=2) == [3]


def test_draft_ends_before_media():
    assert propose([1, 2, 3, 4, 5, object(), 6, 1, 2, 3, 4]) == [5]


@needs_native
@pytest.mark.parametrize(
    "options",
    [
        {},
        SAMPLED,
        SAMPLED | {"repeat_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 2},
        SAMPLED | {"json_schema": SCHEMA},
        SAMPLED | {"stop": "e"},
    ],
)
def test_no_prediction_changes_a_reply(chat, options, monkeypatch):
    def reply(prediction):
        return chat.generate("What is it?", WIDE, max_new_tokens=70, prediction=prediction, **options)

    with monkeypatch.context() as patch:
        patch.setattr(NgramProposer, "propose_tokens", lambda *_: [])
        expected = reply(None)
    right = expected.text
    for prediction in (None, "", right, right * 2, right[:20] + "zz" + right[25:], "<|im_end|>\ud800 wrong"):
        assert reply(prediction) == expected


@needs_native
def test_a_right_prediction_saves_most_steps_even_beside_another_reply(chat, monkeypatch):
    """A random model's bytes need not be text, and then no prediction is right. A schema makes them so."""
    options = SAMPLED | {"max_new_tokens": 60, "json_schema": {"type": "string", "pattern": "^[a-z]{80}$"}}
    texts = [chat.generate(text, **options).text for text in ("One", "Two")]
    steps = record_batch_sizes(chat, monkeypatch)
    chat.generate("One", prediction=texts[0], **options)
    assert len(texts[0]) > 50
    assert len(steps) < 10

    streams = [chat.stream(text, prediction=texts[0], **options) for text in ("One", "Two")]
    pieces = list(zip(*streams, strict=True))
    assert ["".join(own) for own in zip(*pieces, strict=True)] == texts


def test_a_back_end_without_drafts_answers_all_the_same(tiny):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], text_backend="transformers")
    assert chat.generate("Hi", max_new_tokens=5, prediction="abc") == chat.generate("Hi", max_new_tokens=5)
    with pytest.raises(mtmd.PromptError, match="prediction must be a string"):
        chat.generate("Hi", prediction=["abc"])


@needs_native
@needs("fastapi")
def test_the_server_takes_openais_predicted_outputs(chat, monkeypatch):
    steps, request = record_batch_sizes(chat, monkeypatch), question("Hi", max_tokens=60, **SAMPLED)
    with serving(chat) as server:
        create = partial(openai_client(server).chat.completions.create, **request, extra_body={"top_k": 8})
        text = create().choices[0].message.content
        assert len(steps) > 30
        for content in (text, [{"type": "text", "text": part} for part in (text[:9], text[9:])]):
            steps.clear()
            assert (
                create(prediction={"type": "content", "content": content}).choices[0].message.content == text
            )
            assert len(steps) < 10
        wrong = server.post("/v1/chat/completions", json=request | {"prediction": "abc"})
        assert (wrong.status_code, "prediction" in wrong.text) == (400, True)

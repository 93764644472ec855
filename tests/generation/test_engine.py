"""The engine over the paged KV cache: mixed batches, shared prefixes and preemption."""

import random
from itertools import count, zip_longest

import pytest

import mtmd
from mtmd.chat.prompt import PromptBuilder
from mtmd.generation import sampler
from mtmd.generation.kv_cache import PAGE_SIZE
from mtmd.generation.sequence import Sequence
from mtmd.generation.structured import matcher
from tests.support import WIDE, needs_native, noise, record_batch_sizes

STORY = "".join(f"{number} sheep. " for number in range(30))


@pytest.fixture(params=[pytest.param("auto", marks=needs_native), "float32"])
def load_chat(request, tiny):
    directory = tiny("qwen3vl")[0]
    return lambda **options: mtmd.load_chat(
        directory, text_backend="native", precision=request.param, **options
    )


def generate_interleaved(chat, prompts, **options):
    streams = [chat.stream(prompt, **options) for prompt in prompts]
    list(zip_longest(*streams))
    return [stream.reply for stream in streams]


def test_prefill_of_several_prompts_and_decoding_share_a_batch(load_chat, monkeypatch):
    engine = (chat := load_chat())._reply_generator.engine
    sizes = record_batch_sizes(chat, monkeypatch)
    sequences = [
        Sequence(tokens=[index] * length, max_new_tokens=9) for index, length in enumerate((5, 100, 150))
    ]
    engine.add_request(sequences[0])
    engine.step()
    for sequence in sequences[1:]:
        engine.add_request(sequence)
    engine.step()
    engine.abort(sequences[0])
    engine.step()
    assert sizes == [5, 192, 1 + 59]
    assert [sequence.generated_count for sequence in sequences] == [2, 2, 1]


def test_common_prompt_of_a_job_is_computed_once_and_stored_once(load_chat, monkeypatch):
    chat, prompt = load_chat(), f"{STORY}<__media__>What?"
    images = [noise(64, 64, seed) for seed in range(6)]
    expected = [load_chat(parallel=1).generate(prompt, image, max_new_tokens=3) for image in images]
    sizes = record_batch_sizes(chat, monkeypatch)
    assert list(chat.generate_many(prompt, images, max_new_tokens=3)) == expected
    assert sum(sizes) < expected[0].prompt_tokens + 6 * (expected[0].prompt_tokens - len(STORY) + 6)
    tables = chat._reply_generator.backend.cache.block_tables
    assert len({tuple(table[: len(STORY) // PAGE_SIZE]) for table in tables}) == 1


def test_job_builds_each_prompt_once_and_hashes_no_embedding(load_chat, monkeypatch):
    chat, calls, build = load_chat(), [], PromptBuilder.build
    monkeypatch.setattr(PromptBuilder, "build", lambda *arguments: calls.append(1) or build(*arguments))
    monkeypatch.delattr("mtmd.encoding.cache.hashlib")
    list(chat.generate_many("What?", [WIDE, noise(64, 64)], max_new_tokens=1))
    assert len(calls) == 2


@pytest.mark.parametrize("page_capacity", [7, 12, 99])
def test_shared_pages_and_preemption_change_no_reply(load_chat, page_capacity):
    chat, reference, rng = load_chat(parallel=3), load_chat(parallel=1), random.Random(page_capacity)
    cache = chat._reply_generator.backend.cache
    cache.page_capacity, cache.pages = page_capacity, cache.pages[:page_capacity]
    for _ in range(3):
        prompts = [STORY[: rng.randrange(len(STORY))] + "?" * rng.randrange(3) for _ in range(5)]
        expected = [reference.generate(prompt, max_new_tokens=40) for prompt in prompts]
        assert generate_interleaved(chat, prompts, max_new_tokens=40) == expected


def test_sequence_that_exceeds_the_cache_is_rejected(load_chat):
    chat = load_chat()
    chat._reply_generator.backend.cache.page_capacity = 2
    with pytest.raises(mtmd.PromptError, match="the KV cache has memory for 128"):
        chat.generate(STORY)
    assert chat.generate("Hi", max_new_tokens=2).completion_tokens == 2


def test_grammar_masks_of_a_batch_take_one_request(load_chat, monkeypatch):
    chat, batch_sizes, run = load_chat(), [], matcher._Worker.run
    schema = {"type": "string", "pattern": "^[a-z]{20}$"}
    chat.generate("Hi", json_schema=schema)
    monkeypatch.setattr(matcher._Worker, "run", lambda *a: batch_sizes.append(len(a[2])) or run(*a))
    replies = generate_interleaved(chat, ["One", "Two", "Three"], json_schema=schema)
    assert [reply.finish_reason for reply in replies] == ["stop"] * 3
    assert 3 in batch_sizes


def test_waiting_requests_do_not_preempt_those_that_are_not_streamed(load_chat, monkeypatch):
    engine = (chat := load_chat(parallel=1))._reply_generator.engine
    sizes = record_batch_sizes(chat, monkeypatch)
    sequences = [Sequence(tokens=[index] * 5, max_new_tokens=60) for index in range(4)]
    list(zip_longest(*map(engine.run_request, sequences)))
    assert sum(sizes) == 4 * (5 + 59)


def test_repeated_step_does_not_change_a_seeded_reply(load_chat, monkeypatch):
    chat, options = load_chat(), {"temperature": 1, "seed": 1, "max_new_tokens": 12}
    expected = chat.generate("Hi", **options).text
    try_token, call_indexes = sampler._try_token, count()

    def fail_once(*arguments):
        if next(call_indexes) == 10:  # while both replies are in the batch
            raise RuntimeError
        return try_token(*arguments)

    monkeypatch.setattr(sampler, "_try_token", fail_once)
    assert [reply.text for reply in generate_interleaved(chat, ["Hi", "Hi"], **options)] == [expected] * 2


def test_cache_reserves_an_eighth_of_a_limited_address_space(load_chat, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (8 << 24, 8 << 24))
    assert 1 << 23 < load_chat(context=2**26)._reply_generator.backend.cache.pages.nbytes <= 1 << 24

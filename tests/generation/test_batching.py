"""Replies that advance together are the replies that they would be alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from types import SimpleNamespace

import pytest
import torch

import mtmd
from mtmd.generation import scheduler
from mtmd.generation.sampler import Sampler
from mtmd.generation.sequence import Sequence
from tests.support import TALL, WIDE, needs, noise, record_batch_sizes, relative_error
from tests.tools import make_mimo_text, tiny_ggufs, tiny_models

BACKENDS = ["transformers", pytest.param("llama.cpp", marks=needs("llama_cpp"))]
TEMPLATE = tiny_models.template(tiny_models.QWEN_PICTURE)
STORY = "".join(f"{number} sheep. " for number in range(40))  # past the window of 128 tokens, and a chunk


@pytest.fixture
def open_chat(tiny, tmp_path):
    """qwen3vl has M-RoPE and DeepStack, qwen35 recurrent layers, and mimo sliding windows."""

    def open_chat(name, backend, **options):
        text = tower = tiny("qwen25vl" if name == "mimo" else name)[0]
        if name == "mimo" and backend == "llama.cpp":
            make_mimo_text.write(text := tmp_path / "text.gguf", tiny_models.WIDTH)
        elif name == "mimo":
            tiny_models.text_only("mimo_v2_flash", text := tmp_path / "text")
        elif backend == "llama.cpp":
            text = tiny_ggufs.write(tiny(name)[1], tmp_path / "text.gguf", TEMPLATE)
        exact = {
            "precision": "float32",
            "flash_attention": False,
            "cache_type_k": "f32",
            "cache_type_v": "f32",
        }
        return mtmd.load_chat(text, mmproj=tower, **exact | options)

    return open_chat


@pytest.fixture
def logits(monkeypatch):
    """The logits behind each reply, in the order in which the replies were asked for."""
    seen, initialize, append_tokens = {}, Sequence.__post_init__, Sampler.append_tokens

    def record_and_append(sampler, batch_logits, sequences):
        for row, sequence in zip(batch_logits.clone(), sequences, strict=True):
            seen[sequence].append(row)
        append_tokens(sampler, batch_logits, sequences)

    monkeypatch.setattr(
        Sequence, "__post_init__", lambda sequence: seen.update({sequence: []}) or initialize(sequence)
    )
    monkeypatch.setattr(Sampler, "append_tokens", record_and_append)
    return seen


def read_interleaved(streams):
    list(zip_longest(*streams))
    return [stream.reply for stream in streams]


def create_requests(count=4):
    media = [WIDE, (), [TALL, noise(64, 96)], ()]
    texts = [f"What? {STORY}", "Hi", "Compare them.", STORY[::-1][:120]]
    return [(f"{n}{texts[n % 4]}", media[n % 4], 30 + 7 * n) for n in range(count)]


@pytest.mark.filterwarnings("ignore:.*M-RoPE")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["qwen3vl", "qwen35", "kimik25", "mimo"])
def test_batched_replies_equal_unbatched_replies(open_chat, logits, monkeypatch, name, backend):
    reference, chat = open_chat(name, backend, parallel=1), open_chat(name, backend)
    expected = [
        reference.generate(text, media, max_new_tokens=count) for text, media, count in create_requests()
    ]
    batch_sizes = record_batch_sizes(chat, monkeypatch)
    call_sizes, method = [], "_run_batch" if backend == "llama.cpp" else "_run_model"
    run_model = getattr(chat._reply_generator.backend, method)
    monkeypatch.setattr(
        chat._reply_generator.backend, method, lambda *a: call_sizes.append(len(a[0])) or run_model(*a)
    )
    replies = read_interleaved(
        [chat.stream(text, media, max_new_tokens=count) for text, media, count in create_requests()]
    )
    assert replies == expected
    rows = [torch.stack(each) for each in logits.values()]
    assert all(relative_error(*pair) < 2e-3 for pair in zip(rows[4:], rows[:4], strict=True))
    assert sum(batch_sizes) == sum(reply.prompt_tokens + reply.completion_tokens - 1 for reply in replies)
    assert (4 in call_sizes) == ((name, backend) != ("qwen35", "transformers"))

    for (text, media, _), reply in zip(create_requests(), replies, strict=True):
        turns = zip(
            ("user", "assistant", "user"),
            ("<__media__>" * len(as_list(media)) + text, reply.text, "Why?"),
            strict=True,
        )
        messages = [{"role": role, "content": content} for role, content in turns]
        batch_sizes.clear()
        assert chat.generate(messages, media, max_new_tokens=4) == reference.generate(
            messages, media, max_new_tokens=4
        )
        assert sum(batch_sizes) < 32 + len(reply.text) + 36  # its prefix was kept


def as_list(media):
    return media if isinstance(media, list | tuple) else [media]


@pytest.mark.parametrize("backend", BACKENDS)
def test_more_requests_than_slots_from_threads_and_interleaved(open_chat, backend):
    chat = open_chat("qwen3vl", backend, parallel=2)

    def generate(request):
        text, media, count = request
        return chat.generate(text, media, max_new_tokens=count, temperature=0.8, seed=count)

    expected = list(map(generate, create_requests(5)))
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(generate, create_requests(5))) == expected
    streams = [chat.stream(t, m, max_new_tokens=n, temperature=0.8, seed=n) for t, m, n in create_requests(5)]
    assert read_interleaved(streams) == expected


def test_unread_stream_pauses_and_prefill_shares_its_batches(open_chat, monkeypatch):
    chat = open_chat("qwen3vl", "transformers")
    batch_sizes, paused = record_batch_sizes(chat, monkeypatch), chat.stream("Hi", max_new_tokens=3000)
    next(paused)
    batch_sizes.clear()
    reply = chat.generate(STORY * 3, max_new_tokens=60)
    assert batch_sizes[:4] == [256] * 4
    assert sum(batch_sizes) == reply.prompt_tokens + 59 + scheduler.MAX_UNREAD_TOKENS


@pytest.mark.parametrize("name", ["qwen3vl", "mimo"])
def test_interrupted_batch_corrupts_no_other_reply(open_chat, name):
    def interrupt(*_):
        raise KeyboardInterrupt

    chat = open_chat(name, "transformers")
    expected = chat.generate(STORY, max_new_tokens=20)
    kept, broken = chat.stream(STORY, max_new_tokens=20), chat.stream("Hi", max_new_tokens=20)
    next(kept), next(broken), next(broken)
    with (
        chat._reply_generator.backend._model.get_decoder().layers[1].register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(broken)
    assert read_interleaved([kept]) == [expected]


def test_error_fails_only_its_own_reply(open_chat, monkeypatch):
    chat = open_chat("qwen3vl", "transformers")
    expected = chat.generate("Hi", max_new_tokens=12)
    healthy, broken = chat.stream("Hi", max_new_tokens=12), chat.stream("Ho", max_new_tokens=12)
    next(healthy), next(broken)
    broken._sequence.constraint = SimpleNamespace(accept_token=lambda *_: 1 / 0)
    assert read_interleaved([healthy]) == [expected]
    with pytest.raises(ZeroDivisionError):
        list(broken)


@needs("llama_cpp")
@pytest.mark.filterwarnings("ignore:.*M-RoPE")
@pytest.mark.parametrize("name", ["qwen3vl", "qwen35", "mimo"])
def test_llama_cpp_cache_grows_without_recomputation(open_chat, monkeypatch, name):
    reference, chat = open_chat(name, "llama.cpp", parallel=1), open_chat(name, "llama.cpp")
    expected = [
        reference.generate(text, media, max_new_tokens=count) for text, media, count in create_requests()
    ]
    monkeypatch.setattr("mtmd.generation.backends.llama_backend._INITIAL_CAPACITY", 1)
    batch_sizes, order = record_batch_sizes(chat, monkeypatch), [1, 2, 3, 0]
    replies = read_interleaved(
        [chat.stream(t, m, max_new_tokens=n) for t, m, n in map(create_requests().__getitem__, order)]
    )
    assert replies == [expected[number] for number in order]
    assert sum(batch_sizes) == sum(reply.prompt_tokens + reply.completion_tokens - 1 for reply in replies)

"""The decoder on the C kernels, against the plain one and against itself."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import transformers

import mtmd
from mtmd.generation.backends.interface import BatchItem
from mtmd.kernels.selection import list_instruction_sets
from tests.kernels.test_kernels import TOLERANCES
from tests.models.text.test_plain import STORY, TEXT_MODELS, load, text_model
from tests.support import CAT, SMOLVLM, build_prompt_tokens, needs_native, relative_error
from tests.tools import tiny_models

pytestmark = needs_native
SETS = [found.name for found in list_instruction_sets() or ()]


def load_backend(directory, **options):
    return load(directory, **options)._reply_generator.backend


def get_positions(start, end):
    return [(index, index, index) for index in range(start, end)]


def create_item(slot, start, chunk, output_count=1):
    return BatchItem(slot, start, [chunk], get_positions(start, start + len(chunk)), output_count)


def run_steps(model, tokens, lengths):
    """Return the logits after each token, from steps of these lengths."""
    model.cache.truncate_cache(0, 0)
    spans = pairwise(accumulate(lengths, initial=0))
    return torch.cat([model.forward([create_item(0, a, tokens[a:b], b - a)]) for a, b in spans])


def draw_tokens(count, seed=0):
    return np.random.RandomState(seed).randint(0, 256, count).tolist()


def select_top(logits, expected):
    """The likeliest tokens' logits, which are the ones that the head rescores."""
    tokens = expected.topk(5).indices
    return logits.gather(-1, tokens), expected.gather(-1, tokens)


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("name", ["biases", "tied", "granite", "qwen3"])
def test_it_equals_the_plain_decoder(name, isa, precision, tmp_path, monkeypatch):
    model, tokens = text_model(name, tmp_path), draw_tokens(200)
    if name == "tied":
        model.bfloat16().save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("mtmd.generation.backends.native.select_instruction_set", lambda _: None)
        expected = run_steps(load_backend(tmp_path), tokens, [200])
    monkeypatch.setenv("MTMD_MAX_ISA", isa)
    logits = run_steps(load_backend(tmp_path, precision=precision), tokens, [150, 1, 2, 7, 40])
    assert relative_error(logits, expected) < TOLERANCES["int8"] * (2 if precision == "int8" else 1)
    if precision == "auto":
        assert relative_error(*select_top(logits, expected)) < TOLERANCES["int16"]


def test_deepstack_and_mrope_equal_the_plain_decoders(tiny):
    fused, plain = (
        load_backend(tiny("qwen3vl")[0], precision=precision) for precision in ("auto", "float32")
    )
    chunks = [draw_tokens(5), torch.randn(210, plain.width, generator=torch.manual_seed(0)), draw_tokens(2)]
    positions = (
        get_positions(0, 5) + [(5, 5 + n // 15, 5 + n % 15) for n in range(210)] + get_positions(20, 22)
    )
    logits, expected = (model.forward([BatchItem(0, 0, chunks, positions, 1)]) for model in (fused, plain))
    assert plain.width > tiny_models.WIDTH
    assert relative_error(*select_top(logits, expected)) < TOLERANCES["int16"]


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("isa", SETS)
def test_a_rows_bits_depend_on_no_batch_step_or_thread_count(isa, precision, tmp_path, monkeypatch):
    text_model("qwen3", tmp_path)
    monkeypatch.setenv("MTMD_MAX_ISA", isa)
    model, texts = load_backend(tmp_path, precision=precision), [draw_tokens(140, seed) for seed in range(3)]
    expected = [run_steps(model, tokens, [1] * 140) for tokens in texts]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(run_steps(model, texts[0], [63, 2, 5, 12, 19, 39]), expected[0])
    model.cache.truncate_cache(0, 0)
    starts = dict(enumerate((60, 127, 3)))
    logits = model.forward([create_item(slot, 0, texts[slot][:start]) for slot, start in starts.items()])
    assert torch.equal(logits, torch.stack([expected[slot][start - 1] for slot, start in starts.items()]))
    spans = {slot: slice(start, start + 6 - 2 * slot) for slot, start in starts.items()}
    batch = [create_item(slot, s.start, texts[slot][s], s.stop - s.start) for slot, s in spans.items()]
    logits = model.forward([batch[0], create_item(3, 0, texts[0][:70], 0), *batch[1:]])
    assert torch.equal(logits, torch.cat([expected[slot][span] for slot, span in spans.items()]))


def test_truncated_tokens_leave_no_trace_even_as_nan(tmp_path):
    text_model("llama", tmp_path)
    model, tokens = load_backend(tmp_path), draw_tokens(80)
    expected = run_steps(model, tokens, [80])
    model.cache.truncate_cache(0, 30)
    assert model.forward([create_item(0, 30, torch.full((60, model.width), torch.nan))]).isnan().all()
    model.cache.truncate_cache(0, 30)
    assert torch.equal(model.forward([create_item(0, 30, tokens[30:70])])[0], expected[69])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_it_answers_as_the_plain_decoder_does(name, tmp_path):
    text_model(name, tmp_path)
    ours, plain = (load(tmp_path, precision=precision) for precision in ("auto", "float32"))
    assert ours.generate(STORY, max_new_tokens=6).text == plain.generate(STORY, max_new_tokens=6).text


@pytest.mark.slow
def test_smolvlms_log_probabilities_are_within_a_twentieth_of_transformers():
    from tests.tools import oracle

    chat, question = mtmd.load_chat(SMOLVLM), "Describe this picture."
    media = [chat.encoder.preprocess(CAT, max_tokens=64)]
    _, tokens, logits = oracle.our_greedy(chat, 40, question, media)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    prompt = [
        entry if isinstance(entry, int) else None for entry in build_prompt_tokens(chat, question, media)
    ]
    with torch.inference_mode():
        inputs = oracle.model_inputs(model, chat.encoder.config, media, prompt + tokens[:-1])
        expected = model(**inputs).logits[0, -len(tokens) :]
    assert torch.dist(*select_top(logits.log_softmax(1), expected.log_softmax(1)), torch.inf) < 0.05

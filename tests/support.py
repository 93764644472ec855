"""Paths and measures that the tests share."""

import importlib.util
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from PIL import Image

from mtmd.chat.messages import conversation, slots_of
from mtmd.generation.logits_processors import CHAT_PROCESSORS
from mtmd.kernels.selection import list_instruction_sets
from mtmd.preprocess.budget import Budget

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
CAT, ROCKET = ROOT / "examples" / "cat.png", ROOT / "examples" / "rocket.jpg"
WIDE, TALL = GOLDEN / "wide.png", GOLDEN / "tall.png"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SIGLIP2, DINOV2 = "google/siglip2-base-patch16-224", "facebook/dinov2-small"
WHISPER, SPEECH = "openai/whisper-tiny", ROOT / "examples" / "speech.opus"
INPUTS, SUITES = ROOT / "tests" / "inputs", ROOT.parent / "shared" / "suites"

needs_suites = pytest.mark.skipif(not SUITES.is_dir(), reason="the public suites are not in ../shared/suites")
needs_native = pytest.mark.skipif(not list_instruction_sets(), reason="the native kernels cannot run here")


def needs(module):
    """Skip where an extra is missing, except in CI's last run, which has them all."""
    missing = importlib.util.find_spec(module) is None and not os.environ.get("MTMD_SKIP_NOTHING")
    return pytest.mark.skipif(missing, reason=f"{module} is not installed")


def needs_programs(*names):
    missing = [
        name for name in names if shutil.which(name) is None and not os.environ.get("MTMD_SKIP_NOTHING")
    ]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def relative_error(ours, expected):
    ours, expected = np.asarray(ours, np.float64), np.asarray(expected, np.float64)
    assert ours.shape == expected.shape
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def mean_cosine(ours, expected):
    ours, expected = np.asarray(ours, np.float64), np.asarray(expected, np.float64)
    return ((ours * expected).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(expected, axis=1)).mean()


def level_gap(ours, expected):
    """Return each sample's distance in 8-bit levels."""
    ours, expected = np.asarray(ours, int), np.asarray(expected, int)
    assert ours.shape == expected.shape
    return np.abs(ours - expected)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))


def build_prompt_tokens(chat, prompt, media=(), thinking=None, **budget):
    """Return the sequence that the text model would read: tokens, and rows of embeddings."""
    messages = conversation(prompt, media)
    sized = [chat._media.plan_media(slot.media, Budget(**budget)) for slot in slots_of(messages)]
    return chat._reply_generator._builder.build(
        messages, [chat._media.open(s).key for s in sized], thinking
    ).expand_tokens()


def record_batch_sizes(chat, monkeypatch):
    """Return a list that gets the number of tokens in each batch of the text model."""
    sizes, backend = [], chat._reply_generator.backend
    forward = backend.forward

    def record_and_forward(batch):
        sizes.append(sum(len(item.positions) for item in batch))
        return forward(batch)

    monkeypatch.setattr(backend, "forward", record_and_forward)
    return sizes


def force_tokens(token_ids, eos_id):
    """Return a logits processor under which the most likely tokens spell `token_ids`, and then end."""

    def boost_next_token(logits, sequences):
        for row, sequence in zip(logits, sequences, strict=True):
            count = sequence.generated_count
            row[token_ids[count] if count < len(token_ids) else eos_id] += 1000

    return boost_next_token


def rewrite_gguf(source, target, settings=None, tensors=None):
    """Copy a float32 GGUF file with some settings and tensors replaced. None removes one."""
    reader = gguf.GGUFReader(source)
    kept = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    settings = kept | (settings or {})
    writer = gguf.GGUFWriter(target, settings.pop("general.architecture"))
    for key, value in settings.items():
        if value is not None:
            kinds = reader.fields[key].types if key in reader.fields else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *kinds)
    for name, values in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, np.array(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def script(chat, monkeypatch, text):
    """Make the text model's most likely tokens spell `text`, and then end."""
    generator, tokenizer = chat._reply_generator, chat._reply_generator.backend.tokenizer
    processor = force_tokens(tokenizer.tokenize(text, special=True), tokenizer.grammar_tokenizer.eos_token)
    start_reply = generator.start_reply

    def record_and_start(prompt, *arguments, **options):
        chat.last_tokens = prompt.pieces[-1]
        chat.last_prompt = tokenizer.detokenize(chat.last_tokens)
        return start_reply(prompt, *arguments, **options)

    monkeypatch.setattr(generator, "start_reply", record_and_start)
    monkeypatch.setattr(generator.engine.sampler, "_processors", [processor, *CHAT_PROCESSORS])

"""Compares the audio encoders with transformers and llama.cpp."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import mtmd
from mtmd.checkpoint.loading.loader import Loader
from mtmd.checkpoint.loading.trainable import Model
from mtmd.media.audio import samples_of
from tests.support import CAT, SPEECH, build_prompt_tokens, mean_cosine, needs, relative_error
from tests.tools import converter, oracle
from tests.tools.tiny_listeners import LISTENERS, babble

FEATURE_EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=128)


def extract_features(samples, **options):
    return FEATURE_EXTRACTOR(
        samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **options
    )


def encode_audio(source, samples, rate=16000):
    return mtmd.load(source, precision="float32").encode(mtmd.Audio(samples, rate=rate))


def extract_full_windows(samples):
    """Pad and split the mel frames into 30-second windows, as Voxtral's processor does."""
    features = extract_features(
        samples, truncation=False, padding=True, pad_to_multiple_of=480000
    ).input_features
    return torch.stack(features[0].split(3000, dim=1))


@needs("av")
@pytest.mark.hub
@pytest.mark.parametrize(
    "size", ["tiny", *(pytest.param(size, marks=pytest.mark.slow) for size in ("base", "small"))]
)
@torch.no_grad()
def test_pretrained_whisper_encoder_matches_transformers(size):
    name, [samples] = f"openai/whisper-{size}", samples_of(mtmd.Audio(SPEECH), 16000)
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    [expected] = (
        transformers.WhisperModel.from_pretrained(name).encoder(features.input_features).last_hidden_state
    )
    actual = encode_audio(name, samples)
    assert len(actual) == -(-len(samples) // 320)
    assert actual.sound_seconds == round(len(samples) / 16000, 6)
    assert relative_error(actual, expected[: len(actual)]) < 1e-4
    assert mean_cosine(mtmd.load(name).encode(mtmd.Audio(SPEECH)), expected[: len(actual)]) > 0.9999


@pytest.mark.parametrize("seconds", [0.05, 1.234, 30, 61.5])
@torch.no_grad()
def test_voxtral_pads_to_full_windows(tiny, seconds):
    (directory, model), samples = tiny("voxtral"), babble(seconds)
    expected = model.model.get_audio_features(extract_full_windows(samples)).pooler_output
    assert relative_error(encode_audio(directory, samples), expected) < 1e-4


@pytest.mark.parametrize("seconds", [0.04, 1.234, 2.245])
@torch.no_grad()
def test_ultravox_encodes_without_padding(tiny, seconds):
    """The reference code passes unpadded mel frames to the encoder, with as many position embeddings."""
    (directory, model), samples = tiny("ultravox"), babble(seconds)
    tower, stored = model.model.audio_tower, load_file(directory / "model.safetensors")
    x = extract_features(samples, padding="longest", pad_to_multiple_of=160).input_features
    x = functional.gelu(tower.conv2(functional.gelu(tower.conv1(x)))).mT
    x = x + tower.embed_positions.weight[: x.shape[1]]
    for layer in tower.layers:
        x = layer(x, attention_mask=None)
    x = functional.pad(tower.layer_norm(x)[0], (0, 0, 0, -x.shape[1] % 8)).view(-1, 512)
    pre, up, mid, down = (
        stored[f"multi_modal_projector.{n}.weight"] for n in ("ln_pre", "linear_1", "ln_mid", "linear_2")
    )
    values, gate = (functional.rms_norm(x, [512], pre, 1e-6) @ up.T).chunk(2, dim=1)
    expected = functional.rms_norm(values * functional.silu(gate), [48], mid, 1e-6) @ down.T
    assert relative_error(encode_audio(directory, samples), expected) < 1e-4


@pytest.mark.parametrize(("name", "seconds"), [("qwen2_audio", 1.234), ("qwen2_audio", 2.25), ("voxtral", 3)])
def test_greedy_reply_matches_transformers(tiny, name, seconds):
    (directory, model), samples = tiny(name), babble(seconds)
    chat = mtmd.load_chat(directory, precision="float32")
    audio = mtmd.Audio(samples, rate=16000)
    features = extract_features(samples)
    entries = build_prompt_tokens(chat, "What is it?", [audio])
    ids = torch.tensor(
        [[entry if isinstance(entry, int) else model.config.audio_token_id for entry in entries]]
    )
    options = {"feature_attention_mask": features.attention_mask} if name == "qwen2_audio" else {}
    expected, logits = oracle.greedy(
        model,
        8,
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        input_features=features.input_features,
        **options,
    )
    _, tokens, actual = oracle.our_greedy(chat, 8, "What is it?", audio)
    assert tokens == expected
    assert relative_error(actual, logits) < 1e-4
    expected_prefixes = {
        "qwen2_audio": "user\nAudio 1: <|audio_bos|><|media_pad|>",
        "voxtral": "user\n[BEGIN_AUDIO]<|media_pad|>",
    }
    assert expected_prefixes[name] in chat._reply_generator.backend.tokenizer.detokenize(ids[0].tolist())


@pytest.fixture(scope="module")
def converted(tiny, hearing_mimo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    sources = {name: tiny(name)[0] for name in LISTENERS} | {"mimo": hearing_mimo}
    # llama.cpp aborts if the frames do not fill the last token, as with the published stack factor of 8.
    sources["ultravox"] = tmp_path_factory.mktemp("ultravox")
    LISTENERS["ultravox"](sources["ultravox"], stack=4)
    converter.convert(
        [(source, directory / f"mmproj-{name}.gguf") for name, source in sources.items()], directory
    )
    return {name: (source, directory / f"mmproj-{name}.gguf") for name, source in sources.items()}


@needs("llama_cpp")
@pytest.mark.hub
@pytest.mark.parametrize("name", LISTENERS)
def test_full_window_matches_llama_cpp(converted, name):
    """The converter writes float16 convolutions. The audio is loud: llama.cpp's silence floor is higher."""
    from tests.tools.llamacpp import LlamaCppEncoder

    (directory, file), samples = converted[name], np.pad(4 * babble(29.9), (0, 1600))
    assert relative_error(actual := encode_audio(file, samples), encode_audio(directory, samples)) < 2e-3
    if name != "voxtral":  # llama.cpp pools the frames, unlike the model, and then aborts
        with LlamaCppEncoder(file) as llama_cpp:
            assert relative_error(actual, llama_cpp.encode(samples)) < 2e-3


@needs("llama_cpp")
@pytest.mark.hub
@pytest.mark.parametrize(("sample_count", "extra_tokens"), [(3840 * 40 - 240, 0), (96000, 1), (49000, 0)])
def test_mimo_audio_encoder_matches_llama_cpp(converted, sample_count, extra_tokens):
    """A rounding error can flip a code, and thus a whole token. llama.cpp pads the last token differently."""
    from tests.tools.llamacpp import LlamaCppEncoder

    (directory, file), samples = converted["mimo"], babble(sample_count / 24000, 24000)
    with LlamaCppEncoder(file) as llama_cpp:
        expected, actual = llama_cpp.encode(samples), encode_audio(file, samples, 24000).values.numpy()
    assert relative_error(actual, encode_audio(directory, samples, 24000)) < 1e-5
    assert len(actual) - len(expected) == extra_tokens
    assert len(np.unique(actual.round(2), axis=0)) > len(actual) / 2  # many distinct codes are exercised
    audio_encoder = Loader().open_model(file).open_audio_encoder()
    model, captured = Model(audio_encoder, Loader().build_preprocessor(audio_encoder)), {}
    model.load_state_dict(
        {name: audio_encoder.read(name).float() for name in audio_encoder.shapes}, assign=True
    )
    items = [model.preprocess(mtmd.Audio(samples, rate=24000))]
    assert relative_error(model(items).embeddings[0].detach(), actual) < 1e-4
    # llama.cpp takes the skip connection from the middle of its block, before the feed-forward layers.
    model.tower.blocks[2].mlp.register_forward_hook(lambda *args: captured.update(last_branch=args[2]))
    model.tower.norm.register_forward_pre_hook(lambda _, args: args[0] - captured["last_branch"])
    with_early_skip = model(items).embeddings[0].detach()
    assert (
        np.mean([relative_error(a, b) < 2e-3 for a, b in zip(with_early_skip, expected[:-1], strict=False)])
        >= 0.9
    )


def test_mimo_encodes_each_minute_independently(hearing_mimo):
    minute, tail = babble(60, 24000), babble(4, 24000, seed=1)
    other = np.concatenate([babble(59, 24000, seed=2), minute[-24000:]])
    first, second = (
        encode_audio(hearing_mimo, np.concatenate([start, tail]), 24000).values for start in (minute, other)
    )
    assert len(first) == 375 + 26
    assert first[375:].equal(second[375:])
    assert relative_error(first[:375], second[:375]) > 0.1
    assert len(encode_audio(hearing_mimo, minute, 24000)) == 376


@pytest.mark.parametrize("name", LISTENERS)
def test_audio_token_count_serialization_and_trainable_model(tiny, tmp_path, name):
    encoder, audio = mtmd.load(tiny(name)[0], precision="float32"), mtmd.Audio(babble(31), rate=16000)
    embedding = encoder.encode(audio)
    embedding.save(tmp_path / "a.safetensors")
    assert mtmd.Embedding.load(tmp_path / "a.safetensors").layout == embedding.layout
    assert encoder.count_tokens(audio) == len(embedding)
    assert embedding.sound_seconds == 31
    model = mtmd.load_model(tiny(name)[0], device="cpu")
    model.save(tmp_path / "saved")
    [vectors] = model([model.preprocess(audio)]).embeddings
    assert relative_error(vectors.detach(), embedding) < 1e-4
    assert mtmd.load(tmp_path / "saved", precision="float32").encode(audio).values.equal(embedding.values)
    for call, message in (
        (lambda: encoder.encode(CAT), "takes audio, not images"),
        (lambda: encoder.encode(audio, max_tokens=9), "the budget is 9"),
        (lambda: embedding.token_box(0), "no box"),
        (lambda: encoder.save_gguf(tmp_path / "a.gguf"), "no mmproj for audio"),
    ):
        with pytest.raises(mtmd.Error, match=message):
            call()

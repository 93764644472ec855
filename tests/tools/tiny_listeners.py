"""Tiny models that hear, with seeded random weights, under their published names."""

import json
import shutil
import wave

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tools import tiny_models
from tests.tools.tiny_models import TEXT, TOKENS, WIDTH, editing

_ENCODER = {"d_model": 64, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 256}
CODEBOOKS = 12, 9, 5


def babble(seconds, rate=16000, seed=0):
    """Noise and a rising tone, whose loudness changes."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.RandomState(seed).randn(len(time))
    return ((np.sin(400 * time**2) + noise * (1.1 + np.sin(7 * time))) / 20).astype(np.float32)


def write_wav(path, seconds=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((babble(seconds) * 32767).astype("<i2").tobytes())
    return path


def whisper(directory):
    """It has no tokenizer, so it only encodes."""
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 64}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**_ENCODER, **decoder))
    model.save_pretrained(directory)
    transformers.WhisperFeatureExtractor().save_pretrained(directory)
    return model


def _listener(kind, text, folder, audio, pad):
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=TEXT | text,
        audio_config=audio,
        tie_word_embeddings=False,
        **{pad: TOKENS.index("<|media_pad|>")},
    )
    model = tiny_models.save(transformers.AutoModelForSeq2SeqLM, config, folder, "<no pictures>")
    transformers.WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)
    return model


def qwen2_audio(folder):
    return _listener("qwen2_audio", {"model_type": "qwen2"}, folder, dict(_ENCODER), "audio_token_index")


def voxtral(folder):
    audio = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 256}
    return _listener("voxtral", {"model_type": "llama", "head_dim": 32}, folder, audio, "audio_token_id")


def ultravox(folder, stack=8):
    """transformers lacks it, so this returns a Voxtral with the same encoder. It has no text model."""
    model, hidden = voxtral(folder), 96
    tensors = {
        name: value
        for name, value in load_file(folder / "model.safetensors").items()
        if "audio_tower" in name
    }
    for name, shape in {
        "ln_pre": [64 * stack],
        "linear_1": [hidden, 64 * stack],
        "ln_mid": [48],
        "linear_2": [WIDTH, 48],
    }.items():
        tensors[f"multi_modal_projector.{name}.weight"] = torch.randn(shape) / 10 + (len(shape) == 1)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "ultravox",
        "architectures": ["UltravoxModel"],
        "stack_factor": stack,
        "hidden_size": hidden,
    }
    config |= {"audio_config": _ENCODER | {"num_mel_bins": 128, "num_hidden_layers": 3}, "text_config": TEXT}
    (folder / "config.json").write_text(json.dumps(config | {"projector_ln_mid": True}))
    return model


LISTENERS = {make.__name__: make for make in (qwen2_audio, voxtral, ultravox)}


def with_mimos_ear(mimo, folder, out_width=576):
    """Copy the tiny MiMo, and add a tower for sound."""
    shutil.copytree(mimo, folder, ignore=shutil.ignore_patterns("*.index.json"))
    min(folder.glob("*.safetensors")).rename(main := folder / "model.safetensors")
    generator, d, ffn, local = (
        torch.Generator().manual_seed(0),
        32,
        48,
        "audio_encoder.input_local_transformer",
    )

    def drawn(shapes, biased=()):
        tensors = {}
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=generator)
            tensors[f"{name}.weight"] = noise / noise[0].numel() ** 0.5 if shape[1:] else 1 + noise / 10
            if any(part in name for part in biased):
                tensors[f"{name}.bias"] = torch.randn(shape[0], generator=generator) / 10
        return tensors

    block = {f"self_attn.{part}_proj": (d, d) for part in ("q", "k", "v", "out")}
    block |= {"self_attn_layer_norm": (d,), "final_layer_norm": (d,), "fc1": (ffn, d), "fc2": (d, ffn)}
    shapes = {f"encoder.layers.{n}.{name}": shape for n in range(4) for name, shape in block.items()}
    shapes |= {"encoder.conv1": (d, 128, 3), "encoder.conv2": (d, d, 3), "encoder.layer_norm": (d,)}
    shapes |= {"encoder.down_sample_layer.0": (d, d, 2), "encoder.down_sample_norm": (d,)}
    encoder = drawn(shapes, ("q_proj", "v_proj", "out_proj", "norm", "fc", "conv"))
    for number, size in enumerate(CODEBOOKS):
        book = f"encoder.quantizer.vq.layers.{number}._codebook"
        encoder |= {
            f"{book}.embed": torch.randn(size, d, generator=generator) / 5,
            f"{book}.inited": torch.ones(1),
        }
    (own := folder / "audio_tokenizer").mkdir()
    save_file(encoder | {"decoder.unused": torch.ones(1)}, own / "model.safetensors")
    settings = {
        "d_model": d,
        "encoder_ffn_dim": ffn,
        "encoder_attention_heads": 2,
        "encoder_layers": 4,
        "n_mels": 128,
    }
    settings |= {"encoder_attn_window_size": [5, 0], "hybrid_attention": True, "swa_per_block": 2}
    (own / "config.json").write_text(json.dumps(settings | {"encoder_skip_layer_id": 3}))

    block = {f"self_attn.{part}_proj": (d, d) for part in "qkvo"} | {"mlp.down_proj": (d, ffn)}
    block |= {
        "input_layernorm": (d,),
        "post_attention_layernorm": (d,),
        "mlp.gate_proj": (ffn, d),
        "mlp.up_proj": (ffn, d),
    }
    shapes = {f"{local}.layers.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= {f"{local}.norm": (d,), "audio_encoder.projection.mlp.0": (ffn, 4 * d)}
    rest = drawn(
        shapes | {"audio_encoder.projection.mlp.2": (out_width, ffn)}, ("q_proj", "k_proj", "v_proj")
    )
    rest |= {
        f"speech_embeddings.{n}.weight": torch.randn(16, d, generator=generator)
        for n in range(len(CODEBOOKS))
    }
    save_file(load_file(main) | rest, main)
    with editing(folder) as config:
        config["audio_config"] = {"input_local_layers": 2, "group_size": 4, "audio_channels": len(CODEBOOKS)}
    return folder

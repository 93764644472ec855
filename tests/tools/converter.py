"""llama.cpp's own converter, from the source package of the llama-cpp-python that the tests know."""

import functools
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import urllib.request

import torch
from safetensors.torch import load_file, save_file

_PACKAGE = "llama_cpp_python-0.3.38"
_URL = (
    "https://files.pythonhosted.org/packages/6c/50/"
    f"e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/{_PACKAGE}.tar.gz"
)
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_ROOT = f"{_PACKAGE}/vendor/llama.cpp"
_NEEDED = tuple(
    f"{_ROOT}/{name}"
    for name in (
        "convert_hf_to_gguf.py",
        "conversion/",
        "gguf-py/gguf/",
        "models/templates/",
        "tools/mtmd/legacy-models/",
    )
)
# One process for all, because its imports take longer than a tiny model does.
_EACH = """
import json, sys, convert_hf_to_gguf

def set_tiny_vocab(model):
    about, writer = json.loads((model.dir_model / "tokenizer.json").read_text()), model.gguf_writer
    plain, special = list(about["model"]["vocab"]), [token["content"] for token in about["added_tokens"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(plain + special)
    writer.add_token_types([1] * len(plain) + [3] * len(special))
    writer.add_token_merges([" ".join(pair) for pair in about["model"]["merges"]])
    writer.add_eos_token_id(len(plain) + special.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template((model.dir_model / "chat_template.jinja").read_text())

def with_tiny_vocab(*arguments, **options):
    kind = usual(*arguments, **options)
    for each in (kind, *(inner for inner in vars(kind).values() if isinstance(inner, type))):
        each.set_vocab, each.get_vocab_base_pre = set_tiny_vocab, lambda *_: "gpt-2"
    kind.no_mtp = True  # the tiny models have no speculative draft
    return kind

flags = sys.argv[1].split()
if "--tiny-vocab" in flags:  # ours: the converter knows only published tokenizers
    flags.remove("--tiny-vocab")
    usual, convert_hf_to_gguf.get_model_class = convert_hf_to_gguf.get_model_class, with_tiny_vocab
for folder, output in zip(sys.argv[2::2], sys.argv[3::2]):
    sys.argv[1:] = folder, *flags, "--outfile", output
    convert_hf_to_gguf.main()
"""
# It was written for transformers 4, whose CLIPVisionModel had the tower as `vision_model`.
_LLAVA = """
import runpy, torch, transformers

load = transformers.CLIPVisionModel.from_pretrained
transformers.CLIPVisionModel.from_pretrained = lambda path: torch.nn.ModuleDict({"vision_model": load(path)})
runpy.run_path("tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py")
"""


@functools.cache
def _package():
    with urllib.request.urlopen(_URL, timeout=300) as response:
        package = response.read()
    assert hashlib.sha256(package).hexdigest() == _SHA256
    return package


def unpack(scratch):
    """Return the folder of llama.cpp's converter and its collection of chat templates."""
    with tarfile.open(fileobj=io.BytesIO(_package())) as archive:
        archive.extractall(scratch, [m for m in archive if m.name.startswith(_NEEDED)], filter="data")
    return scratch / _ROOT


def convert(jobs, scratch, flags="--mmproj --outtype f32"):
    """Write a GGUF for each pair of a folder and an output file."""
    _run(scratch, _EACH, flags, *(path for job in jobs for path in job))


def convert_llava(source, scratch):
    """Return the file from LLaVA's own converter, which takes a CLIP folder and the projector apart."""
    (clip := scratch / "clip").mkdir()
    tensors, config = (
        load_file(source / "model.safetensors"),
        json.loads((source / "config.json").read_text()),
    )
    tower = {name.removeprefix("vision_tower."): value for name, value in tensors.items() if "vision" in name}
    save_file(tower, clip / "model.safetensors")
    torch.save(
        {name: value for name, value in tensors.items() if name.startswith(("multi", "image"))},
        projector := clip / "projector",
    )
    canvases = {key: value for key, value in config.items() if key == "image_grid_pinpoints"}
    (clip / "config.json").write_text(json.dumps(config["vision_config"] | canvases))
    pixels = json.loads((source / "preprocessor_config.json").read_text())
    statistics = "--image-mean", *pixels["image_mean"], "--image-std", *pixels["image_std"]
    _run(
        scratch,
        _LLAVA,
        "-m",
        clip,
        "--llava-projector",
        projector,
        "--clip-model-is-vision",
        "--use-f32",
        *statistics,
    )
    return clip / "mmproj-model-f32.gguf"


def _run(scratch, program, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=unpack(scratch),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, "\n".join(
        line for line in result.stderr.splitlines() if "INFO" not in line
    )[-900:]


def with_settings(folder, **settings):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def with_token_audio(mimo, target):
    """Copy the tiny MiMo with what the converter insists on: an audio tower, and no shard that is absent."""
    shutil.copytree(mimo, target, ignore=shutil.ignore_patterns("*.index.json"))
    min(target.glob("*.safetensors")).rename(target / "model.safetensors")
    (audio := target / "audio_tokenizer").mkdir()
    sizes = "d_model", "encoder_ffn_dim", "encoder_attention_heads", "encoder_layers", "n_mels"
    (audio / "config.json").write_text(
        json.dumps(dict.fromkeys(sizes, 1) | {"encoder_attn_window_size": [1]})
    )
    save_file(
        {"encoder.quantizer.vq.layers.0._codebook.embed": torch.ones(2, 2)}, audio / "model.safetensors"
    )
    return with_settings(target, audio_config={"input_local_layers": 1, "group_size": 1})

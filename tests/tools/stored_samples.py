"""A small project with one sample of each stored format, written by published models.

With a release's `mtmd` first on the path, `python -m tests.tools.stored_samples DIRECTORY` writes it.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import transformers
from PIL import Image

import mtmd
from mtmd.cli import main
from tests.support import CAT, DINOV2, GOLDEN, ROCKET, SIGLIP2, SMOLVLM, SPEECH, WHISPER
from tests.tools.documents import report_page
from tests.tools.media import pdf_bytes

MTIME_NS = 1_790_000_000_000_000_000
SCHEMA = {"type": "object", "properties": {"animal": {"type": "boolean"}}, "required": ["animal"]}
SENTENCES = "Eleven ships came into the harbour.", "Two were delayed by fog."
_ASK = ["ask", "images", "-m", SMOLVLM, "--image-max-tokens", "64", "-n", "16"]
_TRANSCRIBE = ["transcribe", "-m", WHISPER]
COMMANDS = {
    "index": ["embed", "images", "documents", "videos", "-m", SIGLIP2, "--dtype", "float16"],
    "tokens": ["embed", "images", "-m", SMOLVLM, "--image-max-tokens", "64", "--dtype", "bfloat16"],
    "vectors.npy": ["embed", "images", "-m", DINOV2],
    "vectors.parquet": ["embed", "index"],
    "answers.jsonl": [*_ASK, "-p", "What is this?"],
    "answers.csv": [*_ASK, "-p", "Is this an animal? Answer in JSON.", "--json-schema", json.dumps(SCHEMA)],
    "pages.md": ["ocr", "documents/report.pdf", "--pages", "1"],
    "pages/": ["ocr", "scans"],
    "speech.srt": [*_TRANSCRIBE, "audio/speech.opus"],
    "transcripts/": [*_TRANSCRIBE, "audio"],
}
"""Each output, with the arguments of the `mtmd` command that writes it."""


def set_input_times(project):
    """Git keeps no modification times, and the stored lines hold them."""
    for name in ("images", "documents", "videos", "scans", "audio"):
        for path in (project / name).iterdir():
            os.utime(path, ns=(MTIME_NS, MTIME_NS))


def write_inputs():
    for name in ("images", "documents", "videos", "scans", "audio"):
        Path(name).mkdir()
    for source in (CAT, ROCKET):
        Image.open(source).convert("RGB").resize((96, 64)).save(f"images/{source.stem}.jpg")
    pages = (f"BT /F1 24 Tf 72 700 Td ({sentence}) Tj ET" for sentence in SENTENCES)
    Path("documents/report.pdf").write_bytes(pdf_bytes(*pages, box="0 0 612 792"))
    report_page().convert("1", dither=Image.Dither.NONE).save("scans/report.png")
    shutil.copy(GOLDEN / "cat-rocket.mp4", "videos")
    shutil.copy(SPEECH, "audio")
    set_input_times(Path())


def write_saved_model():
    """A published tower would be too large to keep, so this one is tiny and random."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as source:
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8)
        transformers.ViTModel(config).save_pretrained(source)
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(source)
        mtmd.load_model(source, overrides={"resample": "bicubic"}).save("model")
    mtmd.load("model", precision="float32").encode("images/cat.jpg").save("embedding.safetensors")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        write_inputs()
        write_saved_model()
        for output, arguments in COMMANDS.items():
            assert main.main([*arguments, "-o", output]) == 0

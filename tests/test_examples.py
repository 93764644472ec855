import re
import runpy
import subprocess
import sys

import pytest
import torch

import mtmd
from tests.support import CAT, ROOT, SMOLVLM, build_prompt_tokens, needs, relative_error, rewrite_gguf
from tests.tools import oracle
from tests.tools.documents import report_page
from tests.tools.serving import serving

pytestmark = [pytest.mark.hub, pytest.mark.slow]
DOCLING = "ibm-granite/granite-docling-258M"
EXPECTED = {
    "ask.py": "cat",
    "ask_pdf.py": "rocket",
    "data_loader.py": "rocket.jpg (64, 576)",
    "embed.py": "[320, 576]",
    "faster_transformers.py": "cat",
    "linear_probe.py": "held out: 0.9",
    "patch_colours.py": "32 x 48 patches",
    "prediction.py": "the same reply",
    "ray_data.py": "rocket.jpg Embedding(tokens=64",
    "similar.py": "launch pad: rocket.jpg",
    "tune_siglip.py": "kestrel washer: washers/kestrel",
}
MARKS = {"ask_pdf.py": needs("pypdfium2"), "ray_data.py": needs("ray")}
NAMES = sorted(
    {path.name for path in (ROOT / "examples").glob("*.py")}
    - {"openai_client.py", "pdf_to_markdown.py", "tune_projector.py"}
)


def output_of(name, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.lower()


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NAMES])
def test_example(name, tmp_path):
    assert EXPECTED[name].lower() in output_of(name, tmp_path)


@needs("fastapi")
def test_the_openai_client_streams_an_answer_about_the_cat(smolvlm_chat, tmp_path):
    with serving(smolvlm_chat) as server:
        assert "cat" in output_of("openai_client.py", tmp_path, f"{server.base_url}/v1")


@needs("llama_cpp")
def test_a_tuned_projector_answers_in_the_command_and_loads_in_llama_cpp(shell, tmp_path):
    from tests.tools.llamacpp import LlamaCppEncoder

    losses = [float(line.split()[-1]) for line in output_of("tune_projector.py", tmp_path).splitlines()]
    assert losses[-1] < losses[0] / 4
    tuned, question = (
        tmp_path / "tuned-mmproj.gguf",
        (CAT, "Who is this?", "--image-max-tokens", 64, "--temp", 0),
    )
    assert "Chelsea" not in shell("mtmd-cli", *question, "-n", 12)[1]
    assert shell("mtmd-cli", *question, "--mmproj", tuned)[:2] == (0, "This is Chelsea.\n")

    picture = mtmd.read_image(CAT).resize((512, 512))
    one_tile = rewrite_gguf(tuned, tmp_path / "one-tile.gguf", {"clip.vision.preproc_image_size": 512})
    with LlamaCppEncoder(one_tile) as llama_cpp:
        theirs = llama_cpp.encode(picture)[-64:]
    ours, untuned = (
        mtmd.load(name, precision="float32").encode(picture, max_tokens=64) for name in (tuned, SMOLVLM)
    )
    assert relative_error(theirs, ours) < 0.01 < relative_error(theirs, untuned)


@needs("pypdfium2")
def test_granite_docling_recovers_a_page_with_transformers_tokens(tmp_path, monkeypatch, capsys):
    """In float32, to compare."""
    from transformers import AutoModelForImageTextToText

    report_page().save(path := tmp_path / "report.pdf", resolution=144)
    ocr, replies = mtmd.load_ocr(precision="float32"), []
    chat, stream = ocr._chat, ocr._chat.stream
    chat.stream = lambda *given, **more: replies.append((given[1], made := stream(*given, **more))) or made
    monkeypatch.setattr(mtmd, "load_ocr", lambda: ocr)
    monkeypatch.setattr(sys, "argv", ["", str(path)])
    runpy.run_path(str(ROOT / "examples" / "pdf_to_markdown.py"))
    markdown = re.sub(" +", " ", capsys.readouterr().out)
    assert re.search(r"^#+ Harbour report$", markdown, re.MULTILINE)
    assert "Eleven ships came into the harbour this week." in markdown
    assert "| Monday | 4 | 310 |\n| Tuesday | 7 | 520 |" in markdown

    # One pass over the reply shows that transformers would choose each of its tokens.
    model = AutoModelForImageTextToText.from_pretrained(DOCLING, dtype=torch.float32)
    [(page, made)], vocabulary = replies, chat._reply_generator.backend.tokenizer
    entries = build_prompt_tokens(chat, "Convert this page to docling.", page)
    prompt = [entry if isinstance(entry, int) else model.config.image_token_id for entry in entries]
    answer = vocabulary.tokenize(made.reply.text, special=True)
    pixels = oracle.pixel_values(chat.encoder.preprocess(page), chat.encoder.config)
    with torch.inference_mode():
        chosen = model(torch.tensor([prompt + answer]), pixel_values=pixels).logits[0].argmax(1).tolist()
    assert chosen[len(prompt) - 1 : -1] == answer
    assert vocabulary.is_eos(chosen[-1])

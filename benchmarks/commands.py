"""Whole processes on published weights, start-up included."""

import json
import sys
from pathlib import Path

from benchmarks.engines import CAT
from benchmarks.harness import DOCLING, PAGES, ROOT, SIGLIP2, SMOLVLM, spread

MTMD, MTMD_CLI = (Path(sys.executable).with_name(name) for name in ("mtmd", "mtmd-cli"))
PAGE, CONVERT = PAGES / "2305.03393v1-pg9.pdf", "Convert this page to docling."
WHOLE_PROMPTS = {
    SMOLVLM: "<|im_start|>User:<__media__>{}<end_of_utterance>\nAssistant:",
    DOCLING: "<|start_of_role|>user<|end_of_role|><__media__>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>",
}


def llama_cpp(bench, model, prompt, most, *pictures, text="q8_0", tower="f16"):
    files = bench.gguf(model, text), bench.gguf(model, tower, "--mmproj")
    return sys.executable, "-m", "benchmarks.llamacpp_answer", *files, prompt, most, bench.threads, *pictures


def race(bench, title, model, picture, question, most):
    """Return each contender's answer."""
    import torch

    prompt = WHOLE_PROMPTS[model].format(question)
    ours = MTMD_CLI, picture, question, "-m", model, "-n", most, "--temp", 0
    commands = {"llama.cpp": llama_cpp(bench, model, prompt, most, picture)}
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        commands["llama.cpp, BF16 tower"] = llama_cpp(bench, model, prompt, most, picture, tower="bf16")
    peer = "benchmarks.transformers_answer", model, picture, question, most
    commands |= {"transformers": (sys.executable, "-m", *peer), "mtmd": ours}
    commands["mtmd int8"] = *ours, "--precision", "int8"
    rounds = [{name: bench.timed(*words) for name, words in commands.items()} for _ in range(bench.rounds)]
    bench.table(title, rounds, accuracy=False)
    outputs = {name: result["output"].strip() for name, result in rounds[-1].items()}
    return {name: text if "mtmd" in name else json.loads(text)["answer"] for name, text in outputs.items()}


def command(bench):
    """A short question about a photo with SmolVLM, against llama.cpp and transformers."""
    answers = race(bench, "One answer about the cat", SMOLVLM, CAT, "What animal is this?", 64)
    print("\nThe answers:", answers)


def page_picture(bench):
    import mtmd

    mtmd.read_image(mtmd.pages(PAGE)[0]).save(path := bench.folder / "page.png")
    return path


def page(bench):
    """A page through Granite-Docling, and how close each answer's words are to the page's own."""
    from tests.tools.documents import word_distance

    answers = race(bench, "A page of a paper", DOCLING, page_picture(bench), CONVERT, 2800)
    (bench.folder / "page.json").write_text(json.dumps(answers, indent=1))
    reference = PAGE.with_suffix(".md").read_text()
    print(
        "\nWord edit distance:",
        {name: f"{word_distance(text, reference):.3f}" for name, text in answers.items()},
    )


def start_up(bench):
    """The shortest commands, beyond the `import torch` that they cannot avoid."""
    bench.run(MTMD, "embed", ROOT / "examples", "-m", SIGLIP2, "-o", f"{bench.folder}/examples/")
    commands = {
        "`mtmd search` by a sentence": (
            MTMD,
            "search",
            bench.folder / "examples",
            "a rocket on a launch pad",
        ),
        "one tile and one token": (MTMD_CLI, CAT, "What is it?", "--image-max-tokens", 64, "-n", 1),
    }
    for name, words in commands.items():
        pairs = [
            [bench.timed(*each)["seconds"] for each in (words, (sys.executable, "-c", "import torch"))]
            for _ in range(3 * bench.rounds)
        ]
        print(
            f"\n{name}: {spread([a for a, _ in pairs])} s, {spread([a - b for a, b in pairs])} beyond torch"
        )
    print(f"\n`mtmd-cli --help`: {spread([bench.timed(MTMD_CLI, '--help')['seconds'] for _ in range(5)])} s")


SUITES = command, page, start_up

"""`mtmd ask` on drawn receipts, with the real SmolVLM."""

import json
import sys
import time
from decimal import Decimal
from pathlib import Path

from benchmarks.harness import SMOLVLM, spread
from tests.tools.documents import RECEIPT_PROMPT, RECEIPT_SCHEMA, receipt

MOST_TOKENS = 48  # about the length of the JSON, so that a rambling answer does not slow the peer


def command(bench, count, *flags):
    """Return the arguments of a run over that many receipts, and its output, which does not exist yet."""
    folder, output = bench.folder / f"receipts-{count}", bench.folder / "answers.jsonl"
    folder.mkdir(exist_ok=True)
    for number in range(count):
        if not (path := folder / f"{number:02}.png").exists():
            receipt(number)[0].save(path)
    output.unlink(missing_ok=True)
    return [
        "ask",
        folder,
        "-p",
        RECEIPT_PROMPT,
        "-j",
        json.dumps(RECEIPT_SCHEMA),
        "-o",
        output,
        *flags,
    ], output


def ask(bench):
    """Receipts a minute at the model's own size, against a plain transformers loop, loading included."""
    count, rounds = 4, []
    for _ in range(bench.rounds):
        arguments, start = command(bench, count)[0], time.perf_counter()
        bench.module("benchmarks.answers", arguments[1])
        rounds.append((time.perf_counter() - start, bench.mtmd(*arguments, "-n", 128)[1]))
    theirs, ours = (spread([60 * count / seconds for seconds in each]) for each in zip(*rounds, strict=True))
    print(f"\nReceipts a minute: transformers {theirs}, mtmd {ours}; {spread([a / b for a, b in rounds])} x.")


def receipts(bench):
    """20 receipts in one tile each: how many lines are valid and right, and whether two kills change them."""
    from jsonschema import Draft202012Validator as Validator

    from tests.tools import folders

    arguments, output = command(bench, 20, "--image-max-tokens", 64, "-n", 128)
    bench.mtmd(*arguments)
    clean = output.read_text()
    answers = [json.loads(json.loads(line)["text"]) for line in clean.splitlines()]
    # In binary floats, few prices are a multiple of 0.01.
    exact = Validator(
        json.loads(json.dumps(RECEIPT_SCHEMA), parse_float=Decimal), format_checker=Validator.FORMAT_CHECKER
    )
    valid = sum(exact.is_valid(json.loads(json.dumps(answer), parse_float=Decimal)) for answer in answers)
    right = {key: sum(a[key] == receipt(n)[1][key] for n, a in enumerate(answers)) for key in answers[0]}
    output.unlink()
    for _ in range(2):
        folders.wait_for_more(child := folders.start(*arguments), output)
        folders.kill_with_its_children(child)
    bench.mtmd(*arguments)
    print(
        f"\n{valid} of 20 are valid. Right: {right}. The same after two kills: {output.read_text() == clean}."
    )


SUITES = ask, receipts

if __name__ == "__main__":
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from mtmd.kernels.selection import select_float_dtype

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=select_float_dtype("auto", torch.device("cpu"))
    )
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": RECEIPT_PROMPT}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    for path in sorted(Path(sys.argv[1]).iterdir()):
        inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)

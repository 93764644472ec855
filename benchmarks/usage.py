"""What a user waits for: an accelerated pipeline, a second question, and inputs of unusual size."""

import json
import time

from PIL import Image

from benchmarks.engines import CAT
from benchmarks.harness import ROOT, SMOLVLM, spread


def accelerate(bench):
    """The whole of transformers' `generate` on the real SmolVLM, before `mtmd.accelerate` and after."""
    command = "benchmarks.transformers_answer", SMOLVLM, CAT, "What animal is this?", 64
    runs = {"transformers": (), "accelerated": ("auto",), "accelerated, int8": ("int8",)}
    rounds = [
        {name: json.loads(bench.module(*command, *precision)) for name, precision in runs.items()}
        for _ in range(bench.rounds)
    ]
    bench.table("`generate` about the cat", rounds, accuracy=False)
    print("\nThe answers:", {name: result["answer"] for name, result in rounds[-1].items()})


def second_turn(bench):
    """The time to an answer's first piece, for a picture's first question and its second."""
    import mtmd

    def wait(messages):
        start = time.perf_counter()
        with chat.stream(messages, max_new_tokens=20) as stream:
            first = next(stream)
            return time.perf_counter() - start, first + "".join(stream)

    chat, waits = mtmd.load_chat(threads=bench.threads, progress=False), []
    for turn in range(bench.rounds):
        picture = {"type": "image", "image": mtmd.read_image(CAT).rotate(turn)}
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What animal is this?"}]}]
        first, answer = wait(messages)
        messages += [
            {"role": "assistant", "content": answer},
            {"role": "user", "content": "What colour is it?"},
        ]
        waits.append((first, wait(messages)[0]))
    firsts, seconds = zip(*waits, strict=True)
    print(f"\nThe first answer begins after {spread(firsts)} s and the second after {spread(seconds)} s:")
    print(f"{spread([first / second for first, second in waits])} times sooner.")


def large_inputs(bench):
    """`mtmd embed` with the tiny MiMoVL, so that reading is what shows."""
    from tests.tools.media import write_video

    cat, folder = Image.open(CAT).convert("RGB"), bench.folder
    cat.resize((8000, 6000)).save(folder / "48-megapixels.jpg")
    for minutes in (1, 10):
        frames = (cat.rotate(step).resize((640, 360)) for step in range(minutes * 60 * 5))
        write_video(folder / f"{minutes}-minutes.mp4", frames, fps=5)
    budgets = {
        CAT: 16,
        ROOT / "tests/inputs/refused/900-megapixels.png": 16,
        folder / "48-megapixels.jpg": 1024,
        folder / "1-minutes.mp4": 30 * 200,
        folder / "10-minutes.mp4": 300 * 200,
    }
    print("\n| input | exit code | seconds | peak MB | of which embeddings |\n" + "| --- " * 5 + "|")
    for path, budget in budgets.items():
        (output := folder / "large.npy").write_bytes(b"")
        code, seconds, peak = bench.mtmd(
            "embed", path, "-m", bench.tiny_model(), "-o", output, "--image-max-tokens", budget
        )
        print(f"| {path.name} | {code} | {seconds:.2f} | {peak:.0f} | {output.stat().st_size / 1e6:.0f} |")


SUITES = accelerate, second_turn, large_inputs

"""A GPU's tests and timings. It needs no network, so every tower has random weights."""

import importlib.util
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import torch
from PIL import Image

from benchmarks import engines
from benchmarks.harness import ROOT, mean_cosine, spread
from benchmarks.towers import mimovl_file, random_model

REPEATS = 5
OURS = ("mtmd", "mtmd, Triton kernels", "mtmd int8, Triton kernels")


def gpu(bench):
    """The GPU tests, and then each tower against transformers in bfloat16. It needs a CUDA GPU."""
    if not torch.cuda.is_available():
        print("\nThere is no CUDA GPU.")
        return
    with ThreadPoolExecutor() as makers:
        models = {
            name: makers.submit(random_model, bench, name) for name in ("qwen25vl", "qwen3vl", "smolvlm")
        }
        models["mimovl"] = makers.submit(mimovl_file, bench)
        # Most of the tests' time is Triton's compiler, which uses one core.
        workers = ["-n", str(min(bench.threads, 12))] if importlib.util.find_spec("xdist") else []
        command = [sys.executable, "-m", "pytest", "-q", *workers, "tests/kernels/test_gpu.py"]
        if subprocess.run(command, cwd=ROOT).returncode:
            sys.exit("the GPU tests failed")
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds; rounds: {bench.rounds}\n"
    )
    print(
        "| tower | side | | tower alone | speed | from a picture | speed | mean cosine |\n"
        + "| --- " * 8
        + "|"
    )
    for name, model in models.items():
        compare(bench, name, model.result())


def compare(bench, name, model):
    peer = "dense PyTorch" if name == "mimovl" else "transformers"
    contenders = {engine: engines.load(engine, model, bench.threads, "cuda") for engine in (peer, *OURS)}
    exact = engines.load("mtmd float32", model, bench.threads, "cuda")
    cat = Image.open(engines.CAT).convert("RGB")
    sides = [side // 32 * 28 if name == "qwen25vl" else side for side in bench.sides]
    for side, picture in (
        [("the cat", cat)] if name == "smolvlm" else [(s, cat.resize((s, s))) for s in sides]
    ):
        expected = exact.encode(picture)
        calls = {(engine, "tower"): it.tower_alone(picture) for engine, it in contenders.items()}
        calls |= {(engine, "whole"): partial(it.encode, picture) for engine, it in contenders.items()}
        rounds = [{key: milliseconds(call) for key, call in calls.items()} for _ in range(bench.rounds)]
        for engine, contender in contenders.items():
            cells = []
            for part in ("tower", "whole"):
                cells.append(f"{median(times[engine, part] for times in rounds):.1f}")
                ratios = [times[peer, part] / times[engine, part] for times in rounds]
                cells.append("" if engine == peer else spread(ratios))
            cosine = mean_cosine(contender.encode(picture), expected)
            print(f"| {name} | {side} | {engine} | {' | '.join(cells)} | {cosine:.5f} |", flush=True)


def milliseconds(call):
    """The median, after a warm-up."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[1:])


SUITES = (gpu,)

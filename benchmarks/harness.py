"""Running contenders in turns, each in a fresh process, and printing the tables."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

ROOT = Path(__file__).parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAGES = ROOT.parent / "shared" / "suites" / "pages"
DOCLING = "ibm-granite/granite-docling-258M"
SIGLIP2 = "google/siglip2-base-patch16-224"
_MEASURED_MTMD = (
    "import sys, mtmd.cli.main, benchmarks.engines; "
    "print(mtmd.cli.main.main(sys.argv[1:]), benchmarks.engines.peak_gigabytes() * 1000)"
)


@dataclass
class Bench:
    folder: Path
    threads: int
    rounds: int
    sides: list[int]

    def run(self, *command):
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        result = subprocess.run(
            list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr[-2000:]}")
        return result.stdout

    def module(self, name, *arguments):
        return self.run(sys.executable, "-m", name, *arguments)

    def mtmd(self, *arguments):
        """Run the command, and return its exit code, seconds and peak megabytes."""
        start = time.perf_counter()
        code, peak = self.run(sys.executable, "-c", _MEASURED_MTMD, *arguments).split()[-2:]
        return int(code), time.perf_counter() - start, float(peak)

    def timed(self, *command):
        """Return a whole process's seconds, peak gigabytes and output."""
        return json.loads(self.module("benchmarks.stopwatch", *command))

    def gguf(self, model, kind, *flags):
        """A published model, by llama.cpp's own converter."""
        from huggingface_hub import snapshot_download

        from tests.tools import converter

        if not (path := self.folder / f"{Path(model).name}-{kind}{''.join(flags)}.gguf").exists():
            folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
            converter.convert([(folder, path)], self.folder, " ".join(["--outtype", kind, *flags]))
        return path

    def tiny_model(self):
        if not (path := self.folder / "tiny.gguf").exists():
            self.module("tests.tools.make_mimovl", "--gguf", path)
        return path

    def measure(self, engine, model, side):
        arguments = engine, model, side, self.threads, self.folder / f"{engine}.npy"
        result = json.loads(self.module("benchmarks.engines", *arguments))
        print(f"{engine}, side {side}: {result['seconds']:.2f} s", file=sys.stderr)
        return result

    def cosine(self, engine):
        """Compare an engine's last embeddings with the last in float32."""
        return mean_cosine(*(np.load(self.folder / f"{name}.npy") for name in (engine, "mtmd float32")))

    def table(self, title, rounds, *, accuracy):
        """`rounds` holds each round's results by engine. The first engine is the peer."""
        peer, *_ = engines = list(rounds[0])
        print(f"\n{title}; rounds: {len(rounds)}\n")
        print(
            f"| | seconds | speed against {peer} | peak GB | mean cosine to float32 |\n" + "| --- " * 5 + "|"
        )
        for engine in engines:
            seconds = spread([results[engine]["seconds"] for results in rounds])
            ratio = spread([results[peer]["seconds"] / results[engine]["seconds"] for results in rounds])
            ran = "gigabytes" in rounds[0][engine]
            peak = f"{max(results[engine]['gigabytes'] for results in rounds):.2f}" if ran else ""
            cosine = f"{self.cosine(engine):.6f}" if ran and accuracy else ""
            print(
                f"| {engine} | {seconds} | {ratio if engine != peer else ''} | {peak} | {cosine} |",
                flush=True,
            )


def mean_cosine(ours, exact):
    exact = np.asarray(exact, np.float64)
    ours = np.asarray(ours, np.float64).reshape(exact.shape)
    return ((ours * exact).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)).mean()


def spread(values):
    """The median, with the range where there is one."""
    middle = f"{median(values):.2f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.2f} to {max(values):.2f})"

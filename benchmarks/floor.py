"""The time that full-size MiMoVL would take at oneDNN's best measured rates on this CPU.

Linear layers count at the rate of their own shapes with packed weights. Attention counts at the
16-bit rate, windows at their true width. Everything else counts as free. An x86 CPU without bfloat16
counts at the rates of avx2_peak.c on every thread instead.
"""

import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

LINEARS = [(3072, 1280), (1280, 2048), (9216, 1280), (1280, 4608)]  # a block's QKV, out, gate and up, down
BLOCK_WEIGHTS = sum(rows * cols for rows, cols in LINEARS)
ROWS = 1024


def bfloat16(rows, cols):
    x = torch.randn(ROWS, cols).bfloat16()
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.randn(rows, cols).bfloat16(), ROWS)
    return lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def int8(rows, cols):
    x = torch.randint(0, 255, (ROWS, cols), dtype=torch.uint8)
    weight = torch.ops.onednn.qlinear_prepack(
        torch.randint(-127, 127, (rows, cols), dtype=torch.int8), [ROWS, cols]
    )
    scales, zeros = torch.ones(rows), torch.zeros(rows, dtype=torch.int64)
    return lambda: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, weight, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def rate(make):
    """Operations a second over one block's linear layers: the best of 30 rounds."""
    products, best = [make(*shape) for shape in LINEARS], float("inf")
    for _ in range(30):
        start = time.perf_counter()
        for product in products:
            product()
        best = min(best, time.perf_counter() - start)
    return 2 * ROWS * BLOCK_WEIGHTS / best


def avx2_rates(threads):
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("avx2_peak.c"), Path(folder, "peak")
        subprocess.run(["cc", "-O3", "-mavx2", "-mfma", source, "-o", program], check=True)
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(threads)]
        peaks = [json.loads(run.communicate()[0]) for run in runs]
    kinds = {"16-bit": "int16", "int8": "int8"}
    return {name: 1e9 * sum(peak[kind] for peak in peaks) for name, kind in kinds.items()}


if __name__ == "__main__":
    side, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    only_avx2 = platform.machine() == "x86_64" and not torch.cpu.get_capabilities().get("avx512_bf16")
    rates = avx2_rates(threads) if only_avx2 else {"16-bit": rate(bfloat16), "int8": rate(int8)}
    patches = (side // 16) ** 2
    linear = 2 * patches * (28 * BLOCK_WEIGHTS + 768 * 1280 + 5120 * (5120 + 4096) / 4)
    attention = 4 * 2048 * patches * (4 * patches + 24 * 129)
    print(json.dumps({name: linear / value + attention / rates["16-bit"] for name, value in rates.items()}))

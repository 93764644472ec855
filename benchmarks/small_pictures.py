"""Microseconds a patch: 64 JPEG files of 128 x 128 through `encode_many`, and one of 512 x 512."""

import io
import json
import sys
import time

import mtmd
from benchmarks.engines import CAT


def jpeg(side, angle):
    mtmd.read_image(CAT).rotate(angle).resize((side, side)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def cost(encoder, pictures):
    start = time.perf_counter()
    patches = 4 * sum(map(len, encoder.encode_many(pictures)))
    return (time.perf_counter() - start) / patches * 1e6


if __name__ == "__main__":
    model, threads, rounds = sys.argv[1], *map(int, sys.argv[2:])
    encoder = mtmd.load(model, device="cpu", threads=threads, progress=False)
    small, large = [jpeg(128, angle) for angle in range(64)], [jpeg(512, 0)]
    cost(encoder, large)
    print(json.dumps([(cost(encoder, small), cost(encoder, large)) for _ in range(rounds)]))

"""Many files, and many clients."""

import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from statistics import median

import httpx2

from benchmarks.engines import CAT

CHAT = "/v1/chat/completions"


def many_files(bench):
    """2,000 and 20,000 small pictures into a folder, with the tiny MiMoVL, and then the same run again."""
    from tests.tools.folders import fill

    print("\n| files | flags | seconds | peak MB | seconds to run again |\n" + "| --- " * 5 + "|")
    for flags, count in product(([], ["--pool", "mean"]), (2000, 20_000)):
        pictures, output = bench.folder / f"pictures-{count}", bench.folder / "stored"
        if not pictures.exists():
            fill(pictures, count, broken_every=400, side=128)
        shutil.rmtree(output, ignore_errors=True)
        command = "embed", pictures, "-m", bench.tiny_model(), "-o", output, *flags
        (_, seconds, peak), (_, again, _) = bench.mtmd(*command), bench.mtmd(*command)
        print(f"| {count} | {' '.join(flags)} | {seconds:.1f} | {peak:.0f} | {again:.1f} |")


@contextmanager
def _server(bench):
    from tests.tools.folders import MTMD

    command = [MTMD, "serve", "--port", "0", "-q", "-t", str(bench.threads)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            address = next(line for line in child.stderr if line.startswith("serving")).split()[-1]
            with httpx2.Client(base_url=address, trust_env=False, timeout=None) as client:
                yield client
        finally:
            child.terminate()


def server(bench):
    """The real SmolVLM behind `mtmd serve`: /health while it encodes, and memory under sixteen clients."""
    import mtmd
    from tests.tools.serving import image_part, metric, png, question, raw_request

    def behave(number):
        picture = png(mtmd.read_image(CAT).rotate(number))
        body = json.dumps(
            question(image_part(picture), "What is it?", image_max_tokens=64, max_tokens=4)
        ).encode()
        if number % 4 == 0:
            with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
                connection.sendall(raw_request(CHAT, body))
                time.sleep(0.5)
        else:
            is_bad = number % 4 == 1
            assert client.post(CHAT, content=body[:-9] if is_bad else body).status_code == (
                400 if is_bad else 200
            )

    with _server(bench) as client, ThreadPoolExecutor(16) as clients:
        pictures = [png(mtmd.read_image(CAT).rotate(-turn)) for turn in range(1, 1 + bench.rounds)]
        work, waits = [clients.submit(client.post, "/v1/image_embeddings", content=p) for p in pictures], []
        while not all(future.done() for future in work):
            waits.append(client.get("/health").raise_for_status().elapsed.total_seconds() * 1000)
            time.sleep(0.02)
        assert all(future.result().is_success for future in work)
        print(f"\n/health, {len(waits)} times: median {median(waits):.1f} ms, most {max(waits):.1f}")
        for start in range(0, 384, 64):
            list(clients.map(behave, range(start, start + 64)))
            print(f"after {start + 64} requests: {metric(client, 'process_resident_memory') / 1e6:.0f} MB")


SUITES = many_files, server

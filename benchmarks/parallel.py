"""Continuous batching: the real SmolVLM behind the server, with concurrent and with sequential clients."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks.engines import CAT
from benchmarks.harness import SMOLVLM, spread

CHAT, MAX_TOKENS, TARGET_RATIO = "/v1/chat/completions", 64, 3
QUESTIONS = (
    "Describe this picture in great detail.",
    "Describe the animal in this picture in as much detail as you can.",
    "Describe the image at length: its colours, its light and all that is in it.",
    "Write a long and detailed description of this photo.",
    "Describe the face, the eyes and the fur in detail.",
    "Explain in detail what is in the foreground and in the background.",
    "Give a detailed description of this image for someone who cannot see it.",
    "Provide a thorough description of everything in this photograph.",
)


def parallel(bench):
    """Eight requests at once against one at a time, and a short request behind a long reply."""
    import mtmd
    from tests.tools.serving import image_part, question, serving

    encoder, image = mtmd.load(SMOLVLM, threads=bench.threads, progress=False), image_part(CAT.read_bytes())
    run_indexes = count()

    def measure_throughput(client_count):
        prefix = f"{next(run_indexes)}."  # so that no prompt is in the KV cache from an earlier run
        requests = [
            question(prefix, image, text, image_max_tokens=64, max_tokens=MAX_TOKENS, temperature=0)
            for text in QUESTIONS
        ]
        start = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            replies = list(pool.map(lambda request: server.post(CHAT, json=request).json(), requests))
        return sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - start)

    def measure_first_token_latency(index):
        long_request = question(image, QUESTIONS[1], image_max_tokens=64, max_tokens=1000, stream=True)
        with server.stream("POST", CHAT, json=long_request) as long_reply:
            lines = long_reply.iter_lines()
            for _ in range(8):
                next(lines)
            start = time.perf_counter()
            with server.stream("POST", CHAT, json=question(f"{index}. Hi", stream=True)) as short:
                events = (json.loads(line[6:]) for line in short.iter_lines() if line.startswith("data: {"))
                next(event for event in events if event["choices"][0]["delta"].get("content"))
                return time.perf_counter() - start

    print(f"\nThe native back end's target ratio is {TARGET_RATIO}.")
    print("\n| back end | tokens per second, sequential | concurrent | ratio | a short request's delay |")
    print("| --- " * 5 + "|")
    files = {f"llama.cpp, {kind.upper()}": {"model": bench.gguf(SMOLVLM, kind)} for kind in ("f16", "q8_0")}
    native = {"native": {}, "native, int8": {"precision": "int8"}}
    for name, options in (native | {"transformers": {"text_backend": "transformers"}} | files).items():
        chat = mtmd.load_chat(**options, mmproj=encoder, parallel=len(QUESTIONS), progress=False)
        with serving(chat) as server:
            measure_throughput(len(QUESTIONS))
            rates = [(measure_throughput(1), measure_throughput(len(QUESTIONS))) for _ in range(bench.rounds)]
            delays = [measure_first_token_latency(index) for index in range(bench.rounds)]
        ratios = [concurrent / sequential for sequential, concurrent in rates]
        columns = map(spread, (*zip(*rates, strict=True), ratios, delays))
        print(f"| {name} | {' | '.join(columns)} s |", flush=True)


SUITES = (parallel,)

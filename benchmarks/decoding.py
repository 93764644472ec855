"""The native decoder on published weights: tokens a second, drafts and accuracy."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

import mtmd
from benchmarks.commands import CONVERT, llama_cpp, page_picture
from benchmarks.engines import CAT
from benchmarks.harness import DOCLING, SMOLVLM, spread

COUNTING = "".join(f"{number}, " for number in range(200)).strip()  # as long as a photo's prompt, and endless
TOKENS = 200


def timed_reply(stream):
    """Return the tokens a second after the first piece, and the reply."""
    next(stream)
    start = time.perf_counter()
    list(stream)
    return (stream.reply.completion_tokens - 1) / (time.perf_counter() - start), stream.reply


def our_rate(bench, precision, threads):
    return json.loads(bench.module("benchmarks.decoding", precision, threads))


def decoding(bench):
    """SmolVLM's text model with no draft, against llama.cpp and the memory's speed."""
    program = bench.folder / "bandwidth"
    bench.run(
        "cc", "-O3", "-march=native", "-fopenmp", Path(__file__).with_name("bandwidth.c"), "-o", program
    )
    print("\n| precision | mtmd | llama.cpp | ratio | the floor | share of it |\n" + "| --- " * 6 + "|")
    for precision, kind in (("auto", "f16"), ("int8", "q8_0")):
        rounds = []
        for _ in range(2 * bench.rounds - 1):
            peer = json.loads(bench.run(*llama_cpp(bench, SMOLVLM, COUNTING, TOKENS, text=kind)))["rate"]
            rate, step_bytes = our_rate(bench, precision, bench.threads)
            floor = float(bench.run(program)) * 1e9 / step_bytes
            rounds.append((rate, peer, rate / peer, floor, rate / floor))
        print(f"| {precision}, {kind.upper()} |", " | ".join(map(spread, zip(*rounds, strict=True))), "|")


def busy_core(bench):
    """Decoding while another program keeps one core busy, against one thread on an idle machine."""
    shares = []
    for _ in range(2 * bench.rounds - 1):
        alone = our_rate(bench, "auto", 1)[0]
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                shares.append(our_rate(bench, "auto", bench.threads)[0] / alone)
            finally:
                other.kill()
    print(f"\nBeside a busy core, decoding has {spread(shares)} of one thread's speed.")


def prediction(bench):
    """Granite-Docling's reply to a page, with that reply as its prediction and with none."""
    chat, picture = mtmd.load_chat(DOCLING, threads=bench.threads, progress=False), page_picture(bench)
    rounds = []
    for _ in range(bench.rounds):
        usual, reply = timed_reply(chat.stream(CONVERT, picture, max_new_tokens=2800))
        rate, again = timed_reply(chat.stream(CONVERT, picture, max_new_tokens=2800, prediction=reply.text))
        assert again == reply
        rounds.append((usual, rate, rate / usual))
    print("\nTokens a second: {} without, {} with; {} x.".format(*map(spread, zip(*rounds, strict=True))))


def logprobs(bench):
    """Each precision's log-probabilities along its own greedy reply, against transformers in float32."""
    from transformers import AutoModelForImageTextToText

    from tests.support import build_prompt_tokens
    from tests.tools import oracle

    print(
        "\n| model | precision | largest gap: chosen | best five | mean KL | same choice |\n"
        + "| --- " * 6
        + "|"
    )
    cases = (SMOLVLM, "Describe this picture in great detail.", CAT), (DOCLING, CONVERT, page_picture(bench))
    for name, question, picture in cases:
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        for precision in ("auto", "int8"):
            chat = mtmd.load_chat(name, precision=precision, threads=bench.threads, progress=False)
            media = [chat.encoder.preprocess(picture)]
            _, tokens, logits = oracle.our_greedy(chat, TOKENS, question, media)
            prompt = [
                each if isinstance(each, int) else None for each in build_prompt_tokens(chat, question, media)
            ]
            with torch.inference_mode():
                inputs = oracle.model_inputs(model, chat.encoder.config, media, prompt + tokens[:-1])
                exact = model(**inputs, logits_to_keep=len(tokens)).logits[0].log_softmax(1)
            gaps = exact - logits.log_softmax(1)
            chosen, best = gaps[range(len(tokens)), tokens].abs().max(), gaps.gather(1, exact.topk(5).indices)
            same = (exact.argmax(1) == torch.tensor(tokens)).sum()
            cells = f"{chosen:.3f} | {best.abs().max():.3f} | {(exact.exp() * gaps).sum(1).mean():.1e}"
            print(f"| {name} | {precision} | {cells} | {same} of {len(tokens)} |", flush=True)


SUITES = decoding, busy_core, prediction, logprobs

if __name__ == "__main__":
    precision, threads = sys.argv[1:]
    chat = mtmd.load_chat(
        precision=precision, threads=int(threads), chat_template="{{ messages[0].content }}"
    )
    model = chat._reply_generator.backend
    model.is_batch_invariant = False
    rate, reply = timed_reply(chat.stream(COUNTING, max_new_tokens=TOKENS))
    assert reply.completion_tokens == TOKENS
    block, depth, vocabulary = model._config.block, model._config.num_layers, model._config.vocab_size
    weights = block.width * (2 * (block.heads + block.kv_heads) * block.head_size + 3 * block.ffn_width)
    cache = 2 * 2 * block.kv_heads * block.head_size * (reply.prompt_tokens + TOKENS / 2)
    step_bytes = depth * (weights * (1 if precision == "int8" else 2) + cache) + vocabulary * block.width
    print(json.dumps([rate, step_bytes]))

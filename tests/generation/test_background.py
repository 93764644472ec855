"""Background loading runs every step and propagates every error."""

import subprocess
import sys
import threading

import pytest

from mtmd.generation.backends.background import BackgroundLoader
from tests.support import CAT, needs_native


def test_steps_run_in_background_once_and_in_order():
    completed, started = [], threading.Event()
    loader = BackgroundLoader(
        [lambda _: started.set(), *(lambda _, n=n: completed.append(n) for n in range(50))]
    )
    assert started.wait(60)
    loader.finish("loading", progress=False)
    assert completed == list(range(50))


def test_error_is_raised_by_every_finish_call():
    loader = BackgroundLoader([lambda _: 1 / 0])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            loader.finish("loading", progress=False)


def run_program(program, *arguments):
    return subprocess.check_output(
        [sys.executable, "-c", program, *map(str, arguments)], text=True, timeout=120
    )


@needs_native
def test_child_forked_during_loading_can_generate(tiny):
    program = """
import multiprocessing, sys, time, mtmd
from mtmd.models.text.fused_causal_lm import FusedDecoder

pack = FusedDecoder._pack_block
FusedDecoder._pack_block = lambda *args: time.sleep(0.2) or pack(*args)
chat = mtmd.load_chat(sys.argv[1])
answer = lambda: print(chat.generate("Hi", max_new_tokens=9).text, flush=True)
(child := multiprocessing.get_context("fork").Process(target=answer)).start()
child.join()
answer()
"""
    child_reply, parent_reply = run_program(program, tiny("smolvlm")[0]).split()
    assert child_reply == parent_reply


@needs_native
def test_default_chat_and_search_do_not_import_transformers(tiny, tmp_path):
    program = """
import sys, mtmd.cli.ask, mtmd.cli.main

image, chat, retriever, index = sys.argv[1:]
assert not mtmd.cli.ask.main([image, "What?", "-m", chat, "-n", "2"])
assert not mtmd.cli.main.main(["embed", image, "-m", retriever, "-o", index + "/"])
assert not mtmd.cli.main.main(["search", index, "a cat"])
print(sorted({"transformers", "torch._dynamo", "sympy"} & set(sys.modules)))
"""
    assert run_program(program, CAT, tiny("smolvlm")[0], tiny("siglip")[0], tmp_path / "index").endswith(
        "[]\n"
    )

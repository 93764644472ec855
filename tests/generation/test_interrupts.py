"""A KeyboardInterrupt leaves a chat usable."""

import sys
import threading
from contextlib import suppress
from itertools import count

import mtmd
from mtmd.generation import engine, kv_cache, scheduler

DEADLOCK_TIMEOUT = 300
FILES = {module.__file__ for module in (engine, kv_cache, scheduler, threading)}


def generate_with_interrupt(chat, event_index):
    """Raise at one of the points where CPython handles signals. Return whether that point was reached."""
    event_indexes = count()

    def interrupt(frame, event, _):
        in_scope = frame.f_code.co_filename in FILES
        if in_scope and event in ("call", "c_return") and next(event_indexes) == event_index:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            chat.generate("Hi", max_new_tokens=2)
        finally:
            sys.setprofile(None)
    return next(event_indexes) > event_index


def test_generate_succeeds_after_an_interrupt_at_any_point(tiny):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], precision="float32", parallel=1)
    expected = chat.generate("Hi", max_new_tokens=2)
    replies = []

    def run_all():
        while generate_with_interrupt(chat, len(replies)):
            replies.append(chat.generate("Hi", max_new_tokens=2))
        replies.append(None)

    thread = threading.Thread(target=run_all, daemon=True)
    thread.start()
    thread.join(DEADLOCK_TIMEOUT)
    assert not thread.is_alive()
    assert replies.pop() is None
    assert set(replies) == {expected}

"""Loads weights in a background thread while the caller does other work."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from mtmd.progress import progress_bar

_step_lock = threading.Lock()
if os.name == "posix":  # fork only between steps; the child runs the remaining steps itself
    os.register_at_fork(
        before=_step_lock.acquire, after_in_parent=_step_lock.release, after_in_child=_step_lock.release
    )


class BackgroundLoader:
    """Runs `steps` in a background thread. Each takes a thread count. `finish` retries a failed step."""

    def __init__(self, steps: Iterable[Callable[[int], None]]) -> None:
        self._steps, self._is_awaited = deque(steps), False
        threading.Thread(target=self._run_in_background, name="mtmd-loading").start()

    def finish(self, label: str, progress: bool | None) -> None:
        self._is_awaited = True
        if self._steps:
            with progress_bar(label, len(self._steps), progress) as bar:
                while self._steps:
                    self._run_step(torch.get_num_threads())
                    bar.update()

    def _run_in_background(self) -> None:
        with suppress(Exception):
            while self._steps and not self._is_awaited and threading.main_thread().is_alive():
                self._run_step(1)

    def _run_step(self, thread_count: int) -> None:
        with _step_lock:
            if self._steps:
                self._steps[0](thread_count)
                self._steps.popleft()

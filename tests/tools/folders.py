"""Folders of pictures to embed, and ways to judge and disturb a run over them."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import mtmd
from tests.support import noise, relative_error

MTMD = Path(sys.executable).with_name("mtmd")


def fill(folder, count, *, broken_every=None, side=64):
    """Write pictures that all differ, some of them cut off, and return the names of the sound ones."""
    folder.mkdir(parents=True, exist_ok=True)
    sound = set()
    for number in range(count):
        path = folder / f"{number:05}.png"
        noise(side + 32 * (number % 3), side, seed=number).save(path, compress_level=0)
        if broken_every and number % broken_every == broken_every - 1:
            path.write_bytes(path.read_bytes()[:200])
        else:
            sound.add(str(path))
    return sound


def assert_same_set(folder, clean):
    ours, expected = mtmd.open_embeddings(folder), mtmd.open_embeddings(clean)
    assert set(ours) == set(expected)
    for name, embedding in ours.items():
        assert embedding.layout == expected[name].layout
        assert relative_error(embedding, expected[name]) < 1e-5


def lines_in(output):
    index = output if output.suffix == ".jsonl" else output / "index.jsonl"
    return index.read_bytes().count(b"\n") if index.exists() else 0


def start(*arguments):
    return subprocess.Popen([MTMD, *map(str, arguments)], stderr=subprocess.DEVNULL)


def wait_for_more(child, folder):
    """Return once a run has stored something, while it still has work left."""
    before = lines_in(folder)
    while lines_in(folder) == before:
        assert child.poll() is None, "the run ended before it could be disturbed"
        time.sleep(0.01)


def kill_with_its_children(child):
    family = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert child.wait() == -9, "the run ended before it could be killed"


def ray_workers(child):
    found = []
    for process in psutil.Process(child.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::MapWorker")
    return found

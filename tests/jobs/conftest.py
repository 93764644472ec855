import csv
import json
from pathlib import Path

import pytest

from tests.tools import folders


@pytest.fixture
def arguments(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.fill(Path("in"), 6)
    model = "-m", tiny("qwen3vl")[0], "--precision", "float32"
    return "ask", "in", *model, "-p", "What?", "-n", 8, "-o", "out.jsonl"


@pytest.fixture
def ask(shell, arguments):
    def run(*flags):
        exit_code, _, stderr = shell("mtmd", *arguments, *flags)
        return exit_code, stderr

    return run


def read_lines(path="out.jsonl"):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))

import json
import shutil
from pathlib import Path

import pytest

from tests.support import CAT, ROCKET, TALL, WIDE


@pytest.fixture
def siglip(tiny):
    return tiny("siglip")[0]


@pytest.fixture
def embed(shell, siglip, tmp_path, monkeypatch):
    """Fill photos/ in a new working directory, and return what embeds it."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for path in (CAT, ROCKET, TALL, WIDE):
        shutil.copy(path, "photos")

    def run(*flags, inputs="photos", output="index", model=siglip):
        code, _, err = shell(
            "mtmd", "embed", inputs, "-m", model, "-o", output, "--precision", "float32", *flags
        )
        assert code == 0, err
        return err

    return run


def hits(shell, *arguments):
    code, out, err = shell("mtmd", "search", *arguments)
    assert code == 0, err
    return [(name, float(score)) for score, name in (line.split("\t") for line in out.splitlines() if line)]


def found(shell, *arguments):
    code, out, err = shell("mtmd", "search", *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def as_an_earlier_release_wrote_it(folder):
    index, newer = Path(folder, "index.jsonl"), ("folder", "digest", "sketch", "words", "moments")
    newer += "ctime_ns", "inode"
    lines = [json.loads(line) for line in index.read_text().splitlines()]
    index.write_text(
        "".join(json.dumps({k: line[k] for k in line if k not in newer}) + "\n" for line in lines)
    )
    Path(folder, "words.sqlite").unlink(missing_ok=True)

"""Files that release 0.3.0 wrote open whole, and its jobs resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mtmd
from tests.support import DINOV2, GOLDEN, SIGLIP2, TALL, mean_cosine, needs, relative_error
from tests.tools import stored_samples
from tests.tools.stored_samples import COMMANDS, SENTENCES
from tests.tools.tiny_listeners import write_wav

RELEASED = GOLDEN / "stored-0.3.0"
hub = pytest.mark.hub


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(RELEASED, tmp_path / "project"))
    stored_samples.set_input_times(directory)


def run_command(shell, output, *extra_arguments):
    """Run the command that wrote `output`, and return its summary line."""
    code, _, stderr = shell("mtmd", *COMMANDS[output], "-o", output, *extra_arguments)
    assert code == 0, stderr
    return stderr.splitlines()[-1]


def assert_unchanged(*paths):
    for path in paths:
        assert Path(path).read_bytes() == (RELEASED / path).read_bytes(), path


def test_saved_model_reproduces_its_embedding():
    encoder = mtmd.load("model", precision="float32")
    expected = mtmd.Embedding.load("embedding.safetensors")
    assert encoder.config.resample == "bicubic"
    assert relative_error(encoder.encode("images/cat.jpg"), expected) < 1e-5
    assert encoder.encode("images/cat.jpg").lineage == expected.lineage


def test_saved_model_and_embedding_can_be_replaced():
    mtmd.load_model("model").save("model")
    mtmd.load("model").encode(TALL).save("embedding.safetensors")
    assert mtmd.Embedding.load("embedding.safetensors").source_size == mtmd.read_image(TALL).size


def test_indexes_open():
    pages = [f"documents/report.pdf#page={number}" for number in (1, 2)]
    index = mtmd.open_embeddings("index")
    assert list(index) == ["images/cat.jpg", "images/rocket.jpg", *pages, "videos/cat-rocket.mp4"]
    assert index.search(index["images/rocket.jpg"], k=1) == [("images/rocket.jpg", pytest.approx(1))]
    assert mtmd.open_embeddings("tokens")["images/cat.jpg"].values.shape == (64, 576)


@hub
@needs("av")
@needs("pypdfium2")
def test_index_is_searched_and_resumes(shell):
    assert "0 stored, 5 unchanged, 0 skipped" in run_command(shell, "index")
    shutil.copy(TALL, "images")
    assert "1 stored, 5 unchanged, 0 skipped" in run_command(shell, "index")
    [best, *_] = json.loads(shell("mtmd", "search", "index", "delayed by fog", "--json")[1])
    assert best["name"] == "documents/report.pdf#page=2"
    hits = json.loads(shell("mtmd", "search", "index", "a rocket on a launch pad", "--json")[1])
    assert next(hit for hit in hits if hit["name"].endswith(".mp4"))["seconds"] >= 2
    expected = mtmd.load_retriever(SIGLIP2).encode_media(["images/cat.jpg"])
    assert mean_cosine(mtmd.open_embeddings("index")["images/cat.jpg"], expected) > 0.999


@hub
def test_token_index_resumes(shell):
    shutil.copy(TALL, "images")
    assert "1 stored, 2 unchanged, 0 skipped" in run_command(shell, "tokens")


@hub
def test_matrix_matches_its_model_and_can_be_replaced(shell):
    names = json.loads(Path("vectors.names.json").read_text())["names"]
    assert mean_cosine(np.load("vectors.npy"), mtmd.load_retriever(DINOV2).encode_media(names)) > 0.999
    shutil.copy(TALL, "images")
    run_command(shell, "vectors.npy")
    assert np.load("vectors.npy").shape == (3, 384)


@needs("pyarrow")
def test_parquet_table_is_written_again_with_equal_vectors(shell):
    from pyarrow import parquet

    run_command(shell, "vectors.parquet")
    current, released = (parquet.read_table(root / "vectors.parquet") for root in (Path(), RELEASED))
    for column in ("name", "page", "second"):
        assert current[column].equals(released[column])
    assert torch.tensor(current["vector"].to_pylist()).equal(torch.tensor(released["vector"].to_pylist()))


@hub
@pytest.mark.parametrize("output", ["answers.jsonl", "answers.csv"])
def test_answers_resume(shell, output):
    def read_rows():
        lines = Path(output).read_text().splitlines()
        return [json.loads(line)["text"] for line in lines] if output.endswith(".jsonl") else lines

    released_rows = read_rows()
    assert "0 stored, 2 unchanged, 0 skipped" in run_command(shell, output)
    shutil.copy(TALL, "images")
    assert "1 stored, 2 unchanged, 0 skipped" in run_command(shell, output)
    assert read_rows()[:-1] == released_rows


@hub
@needs("pypdfium2")
def test_ocr_finds_nothing_new(shell):
    assert "0 stored, 1 unchanged, 0 skipped" in run_command(shell, "pages.md")
    assert "0 stored, 1 unchanged, 0 skipped" in run_command(shell, "pages/")
    assert_unchanged("pages.md", "pages/report.md")


@hub
@pytest.mark.slow
@needs("pypdfium2")
def test_ocr_adds_a_page(shell):
    assert "1 stored, 1 unchanged, 0 skipped" in run_command(shell, "pages.md", "--pages", "1-2")
    for sentence in SENTENCES:
        assert Path("pages.md").read_text().count(sentence) == 1


@hub
@needs("av")
def test_transcripts_resume(shell):
    assert "0 stored, 1 unchanged, 0 skipped" in run_command(shell, "speech.srt")
    write_wav(Path("audio/noise.wav"))
    assert "1 stored, 1 unchanged, 0 skipped" in run_command(shell, "transcripts/")
    assert_unchanged("speech.srt", "transcripts/speech.txt")

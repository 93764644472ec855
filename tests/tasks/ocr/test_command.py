"""`mtmd ocr`."""

import json
import re
from pathlib import Path

import pytest

from tests.support import SUITES, needs
from tests.tasks.ocr.test_ocr import BLANK, LOOP
from tests.tools.documents import receipt, word_distance

PAGE = receipt(1)[0]


@pytest.fixture
def ocr(shell, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PAGE.save("scan.tiff", save_all=True, append_images=[BLANK.copy(), PAGE.copy()])
    flags = "-m", tiny("qwen3vl")[0], "--image-max-tokens", 16, "-np", 1, "-c", 8000
    return lambda *arguments: shell("mtmd", "ocr", *flags, *arguments)


def render_pages(*texts):
    return "".join(
        f"<!-- scan.tiff#page={n} -->\n\n" + f"{text}\n\n" * bool(text) for n, text in enumerate(texts, 1)
    )


def read_body(path):
    return re.sub(r"<!-- mtmd ocr 1 \w+ -->\n$", "", Path(path).read_text())


def test_stdout_mode_writes_no_files(ocr, model):
    model.replies = ["One", "Three"]
    assert ocr("scan.tiff", "-q") == (0, render_pages("One", "", "Three"), "")
    assert [path.name for path in Path().iterdir()] == ["scan.tiff"]


def test_interrupted_run_keeps_its_pages_and_resumes(ocr, model):
    model.replies = ["One", KeyboardInterrupt(), "Three"]
    assert ocr("scan.tiff", "-o", "out.md")[0] == 130
    assert read_body("out.md") == render_pages("One", "")
    with Path(".out.md.jsonl").open("a") as journal:
        journal.write('{"name": "scan.ti')
    assert "1 stored, 2 unchanged" in ocr("scan.tiff", "-o", "out.md")[2]
    assert read_body("out.md") == render_pages("One", "", "Three")


def test_pages_of_several_runs_are_in_page_order(ocr, model):
    model.replies = ["Three", "One"]
    for pages in ("3", "1-2", "2"):
        assert ocr("scan.tiff", "-o", "out.md", "--pages", pages)[0] == 0
    assert read_body("out.md") == render_pages("One", "", "Three")


def test_edited_or_foreign_output_does_not_block_other_outputs(ocr, model):
    model.replies = ["Alone", LOOP, LOOP, LOOP, "New"]
    ocr("scan.tiff#page=1", "-o", "out/a.md")
    Path("in").mkdir()
    PAGE.save("in/a.png")
    ocr("in", "-o", "out")
    Path("out/a.png.md").write_text("Typed in")
    PAGE.save("in/b.png")
    exit_code, _, stderr = ocr("in", "-o", "out")
    assert exit_code == 1
    assert stderr.count("a.png.md: not replaced") == 1
    assert [read_body(f"out/{name}.md").split()[-1] for name in ("a", "a.png", "b")] == ["Alone", "in", "New"]
    Path("out/a.md").rename("moved.md")
    assert "moved.md: not replaced" in ocr("in/b.png", "-o", "moved.md")[2]


def test_failed_page_is_marked_sets_exit_code_and_is_retried(ocr, model):
    model.replies = [LOOP, LOOP, LOOP, "Three", "One"]
    exit_code, _, stderr = ocr("scan.tiff", "-o", "out.md")
    assert exit_code == 1
    assert "scan.tiff#page=1: not read" in stderr
    note = "> **This page could not be read:** the model kept repeating itself."
    assert read_body("out.md") == render_pages(note, "", "Three")
    assert ocr("scan.tiff", "-o", "out.md")[0] == 0
    assert read_body("out.md") == render_pages("One", "", "Three")


def test_edited_or_foreign_file_is_never_replaced(ocr, model):
    model.replies = ["One"]
    ocr("scan.tiff", "-o", "out.md", "--pages", "1")
    (output := Path("out.md")).write_text(edited := output.read_text().replace("One", "Corrected"))
    assert ocr("scan.tiff", "-o", "out.md", "--pages", "1")[0] == 0
    Path("notes.md").write_text(edited := output.read_text())
    for name in ("out.md", "notes.md"):
        exit_code, _, stderr = ocr("scan.tiff", "-o", name)
        assert exit_code == 1
        assert f"{name}: not replaced" in stderr
        assert Path(name).read_text() == edited


def test_different_settings_are_rejected_until_output_is_deleted(ocr, model):
    model.replies = ["One", "Again"]
    ocr("scan.tiff#page=1", "-o", "out.md")
    assert "another choice of flags" in ocr("scan.tiff#page=1", "-o", "out.md", "--no-upright")[2]
    Path("out.md").unlink()
    assert ocr("scan.tiff#page=1", "-o", "out.md", "--no-upright")[0] == 0
    assert read_body("out.md") == render_pages("Again")


def test_directory_output_has_a_stable_file_per_input(ocr, model):
    for seed, name in enumerate(("in/a.jpg", "in/a.png", "in/deep/b.png", "other/A.png"), 10):
        Path(name).parent.mkdir(exist_ok=True)
        receipt(seed)[0].save(name)
    Path("in/broken.png").write_text("not an image")
    model.replies = ["jpg", "png", "deep", "other", "changed"]
    assert ocr("in", "-o", "out")[0] == 1
    ocr("other/A.png", "-o", "out")
    receipt(2)[0].save("in/a.png")
    ocr("in", "-o", "out")
    actual = {
        path.as_posix(): read_body(path).split()[-1]
        for path in Path("out").rglob("*.md")
        if "broken" not in path.name
    }
    assert actual == {
        "out/a.md": "jpg",
        "out/a.png.md": "changed",
        "out/a.png.old-1.md": "png",
        "out/deep/b.md": "deep",
        "out/A.png.2.md": "other",
    }


def test_newer_journal_version_is_rejected(ocr, model):
    model.replies = ["One"]
    ocr("scan.tiff#page=1", "-o", "out.md")
    entry = json.loads((journal := Path(".out.md.jsonl")).read_text())
    assert entry["mtmd"]["format"] == "mtmd-pages"
    assert entry["mtmd"]["version"] == 2
    assert entry["raw"] == "One"
    journal.write_text(json.dumps(entry | {"mtmd": entry["mtmd"] | {"version": 3}}))
    assert "needs a newer mtmd" in ocr("scan.tiff", "-o", "out.md")[2]


@pytest.mark.hub
@pytest.mark.slow
@needs("pypdfium2")
@pytest.mark.skipif(not SUITES.exists(), reason="the public suites are missing")
def test_granite_docling_reads_an_inverted_scan(shell):
    exit_code, markdown, _ = shell("mtmd", "ocr", SUITES / "pages" / "ocr_test_rotated_180.pdf")
    expected = (
        "Docling bundles PDF document conversion to JSON and Markdown in an easy self contained package"
    )
    assert exit_code == 0
    assert word_distance(markdown, expected) == 0

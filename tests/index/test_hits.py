"""Moments, words on pages, the filters, and `mtmd tag`."""

import csv
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import mtmd
from mtmd.cli import contact_sheet
from mtmd.index import catalogue
from mtmd.index.words import FullTextIndex, id_of, searchable
from mtmd.media.decoding import ReadOptions
from mtmd.media.shots import shots
from mtmd.media.video import open_clip
from tests.index.conftest import found, hits
from tests.support import CAT, ROCKET, TALL, needs
from tests.tools import folders
from tests.tools.documents import receipt
from tests.tools.media import pdf_bytes, write_video


def panning(path, seconds, fps=4):
    scene = Image.open(path).convert("RGB").resize((200, 128))
    return [scene.crop((step % 8, 0, 192 + step % 8, 128)) for step in range(seconds * fps)]


def document(*texts):
    return pdf_bytes(*(f"BT /F1 4 Tf 9 50 Td ({text}) Tj ET" for text in texts))


@needs("av")
@pytest.mark.parametrize("flags", [(), ("--dtype", "float16")])
def test_a_short_scene_is_found_at_its_second(shell, embed, monkeypatch, flags):
    monkeypatch.setattr(catalogue, "_LEAST_INDEX_BYTES", 0)
    write_video("photos/a.mp4", panning(TALL, 4) + panning(CAT, 3), 4)
    write_video("photos/film.mp4", panning(CAT, 33) + panning(ROCKET, 3) + panning(CAT, 24), 4)
    panning(ROCKET, 1)[0].save("query.png")
    Path("photos/rocket.jpg").unlink()
    for _ in range(2):
        embed("--prune", *flags)
        best, *others = found(shell, "index", "--image", "query.png")
        assert (best["name"], 33 <= best["seconds"] < 36, best["score"] > 0.99) == (
            "photos/film.mp4",
            True,
            True,
        )
        assert [hit["name"] for hit in others if "seconds" in hit] == ["photos/a.mp4"]
        Path("photos/cat.png").unlink(missing_ok=True)
    stored = mtmd.open_embeddings("index")
    assert (len(stored), len(stored.matrix()[1]), len(stored["photos/film.mp4"])) == (4, 4, 1)


def test_a_still_scene_is_one_shot_and_a_new_slide_another():
    slides = [receipt(seed)[0] for seed in (0, 1)]
    clip = open_clip(mtmd.Video([slides[0]] * 20 + [slides[1]] * 20, fps=2), ReadOptions())
    [first, second] = (second for second, _ in shots(clip))
    assert (first, 10 <= second <= 10.5) == (0, True)


@needs("pypdfium2")
def test_pages_are_found_by_their_words(shell, embed):
    pages = (
        "Minutes of the board",
        "Cloves were shipped from Zanzibar in March",
        "Pepper was shipped from Kochi",
    )
    Path("photos/a.pdf").write_bytes(document(*pages))
    embed()
    for sentence in ("ZANZIBAR", "shipping cloves", 'the "cloves" (Zanzibar)?'):
        best, *_ = listed = found(shell, "index", sentence)
        assert (best["name"], best["page"], best["snippet"]) == ("photos/a.pdf#page=2", 2, pages[1])
        assert [hit["score"] for hit in listed] == sorted((hit["score"] for hit in listed), reverse=True)
    assert (
        hits(shell, "index", "kochi", "--paths")[0][0] == best["path"] == str(Path("photos/a.pdf").resolve())
    )
    assert not any("snippet" in hit for hit in found(shell, "index", "the cat"))
    for sentence in ('"', "NOT OR *", "text: ^a NEAR(", "the"):
        assert len(hits(shell, "index", sentence)) == 7

    Path("photos/a.pdf").rename("photos/b.pdf")
    embed()
    assert hits(shell, "index", "kochi")[0][0] == "photos/b.pdf#page=3"
    Path("photos/b.pdf").write_bytes(document(pages[2]))
    embed()
    assert not any("snippet" in hit for hit in found(shell, "index", "zanzibar"))
    embed("--prune")
    assert b"anzibar" not in Path("index/words.sqlite").read_bytes()
    Path("index/words.sqlite").write_text("damaged" * 99)
    assert "delete it and run mtmd embed again" in shell("mtmd", "search", "index", "kochi")[2]


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("ﬁnal café", "FINAL cafe"),
        ("Счёт на оплату", "счёт"),
        ("東京都の請求書です", "請求書"),
        ("No. A-17/3", "a-17/3"),
    ],
)
def test_words_in_any_script(tmp_path, text, sentence):
    (words := FullTextIndex(tmp_path)).add([stored := searchable(text), searchable("書求請 17 other")])
    assert words.matches(sentence) == [(id_of(stored), 1)]
    assert words.snippet(id_of(stored), sentence) == text.replace("ﬁ", "fi")


def test_under_and_threshold(shell, embed):
    for folder in ("photos/2024", "photos/2024-other", "outside"):
        Path(folder).mkdir()
        shutil.copy(CAT, folder)
    Path("photos/2024/linked").symlink_to("../../outside")
    embed()
    inside = ["photos/2024/cat.png", "photos/2024/linked/cat.png"]
    assert [name for name, _ in hits(shell, "index", "a cat", "--under", "photos/2024/")] == inside
    assert (
        sorted(name for name, _ in hits(shell, "index", "--duplicates", "--under", "photos/2024")) == inside
    )
    assert hits(shell, "index", "a cat", "--under", "index") == []
    assert "absent: no such folder" in shell("mtmd", "search", "index", "a cat", "--under", "absent")[2]
    every = hits(shell, "index", "--image", ROCKET)
    assert hits(shell, "index", "--image", ROCKET, "--threshold", (1 + every[1][1]) / 2) == every[:1]
    assert shell("mtmd", "search", "index", "a cat", "--threshold", "nan")[0] == 2


@pytest.mark.slow
def test_a_printed_path_opens_whatever_its_bytes(embed):
    Path("photos/cat.png").rename(os.fsdecode(b"photos/caf\xe9.png"))
    embed()
    out = subprocess.check_output([folders.MTMD, "search", "index", "--image", CAT, "--paths", "-k", "1"])
    assert Path(os.fsdecode(out.split(b"\t")[1][:-1])).read_bytes() == CAT.read_bytes()


def test_tag_gives_each_item_its_nearest_label(shell, embed, siglip):
    embed()
    labels, (names, matrix) = ["a cat", "=rocket", "a tall one"], mtmd.open_embeddings("index").matrix()
    cosines = matrix @ mtmd.load_retriever(siglip, precision="float32").encode_text(labels).T
    best = [labels[number] for number in cosines.argmax(1)]
    assert shell("mtmd", "tag", "index", *labels)[1].splitlines() == list(map("{}\t{}".format, best, names))
    for _ in range(2):
        assert shell("mtmd", "tag", "index", *labels, "-o", "tags.csv")[:2] == (0, "")
    rows = list(csv.DictReader(Path("tags.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["name"], row["label"]) for row in rows] == [
        (name, label.replace("=", "'=")) for name, label in zip(names, best, strict=True)
    ]
    assert [float(row["score"]) for row in rows] == pytest.approx(cosines.amax(1).tolist(), abs=1e-4)
    Path("tags.csv").write_text("edited")
    assert "not replaced" in shell("mtmd", "tag", "index", *labels, "-o", "tags.csv")[2]
    assert shell("mtmd", "tag", "index", "cat,dog")[0] == 2


def test_a_name_on_a_sheet_has_no_boxes(monkeypatch):
    font, text = contact_sheet._legible("кот.jpg", 13)
    assert bytes(font.getmask(text[0])) != bytes(font.getmask("\uffff"))
    monkeypatch.setattr(contact_sheet, "_FONTS", ())
    assert contact_sheet._legible("кот.jpg", 99)[1] == r"\u043a\u043e\u0442.jpg"

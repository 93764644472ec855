"""An index follows its files."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import mtmd
from mtmd.encoding.pipeline import Pipeline
from tests.index.conftest import as_an_earlier_release_wrote_it, found, hits
from tests.support import CAT, GOLDEN, needs, noise
from tests.tools.media import pdf_bytes

FILES = ["cat.png", "rocket.jpg", "tall.png", "wide.png"]


def vectors(folder="index"):
    return {name: each.values for name, each in mtmd.open_embeddings(folder).items()}


def paths(shell, folder, *flags):
    return sorted(path for path, _ in hits(shell, folder, "--image", CAT, "--paths", "-k", 99, *flags))


@pytest.fixture
def tower_off(monkeypatch):
    return lambda: monkeypatch.delattr(Pipeline, "encode")


@needs("pypdfium2")
@pytest.mark.parametrize("is_old", [False, True])
def test_a_renamed_folder_keeps_its_vectors(embed, tower_off, is_old):
    Path("photos/a.pdf").write_bytes(pdf_bytes("", "0 0 50 50 re f"))
    embed()
    before = vectors()
    if is_old:
        as_an_earlier_release_wrote_it("index")
    Path("photos").rename("Holiday 2024")
    tower_off()
    assert "0 stored, 0 unchanged, 0 skipped, 6 moved" in embed(inputs="Holiday 2024")
    assert "0 stored, 6 unchanged, 0 skipped, in" in embed(inputs="Holiday 2024")
    embed("--prune", inputs="Holiday 2024")
    torch.testing.assert_close({n.replace("Holiday 2024", "photos"): v for n, v in vectors().items()}, before)
    Path("Holiday 2024").rename("photos")
    embed()
    torch.testing.assert_close(vectors(), before)


def test_swapped_copied_and_touched_files(embed, tower_off):
    embed()
    before = vectors()
    for old, new in (("tall", "spare"), ("wide", "tall"), ("spare", "wide")):
        Path(f"photos/{old}.png").rename(f"photos/{new}.png")
    shutil.copy(CAT, "photos/copy.png")
    os.utime("photos/rocket.jpg", (5, 5))
    tower_off()
    embed("--prune")
    sources = {"tall": "wide", "wide": "tall", "copy": "cat"}
    expected = before | {
        f"photos/{name}.png": before[f"photos/{source}.png"] for name, source in sources.items()
    }
    torch.testing.assert_close(vectors(), expected)


def test_another_file_of_the_same_size_and_time_is_no_renaming(embed):
    for seed, name in enumerate("ab"):
        Path("photos/a.bmp").unlink(missing_ok=True)
        noise(64, 64, seed).save(f"photos/{name}.bmp")
        os.utime(f"photos/{name}.bmp", (5, 5))
        assert "moved" not in embed()
    assert not torch.equal(vectors()["photos/a.bmp"], vectors()["photos/b.bmp"])


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_an_index_moves_with_its_files(shell, embed, tmp_path, monkeypatch, carry, is_absolute):
    Path("first").mkdir()
    shutil.move("photos", "first")
    embed(inputs=tmp_path / "first/photos" if is_absolute else "first/photos", output="first/index")
    carry("first", "deep/second", copy_function=shutil.copyfile)
    monkeypatch.chdir("deep")
    expected = [str(tmp_path / "deep/second/photos" / name) for name in FILES]
    assert paths(shell, "second/index") == expected
    assert "0 stored, 4 unchanged" in embed(inputs="second/photos", output="second/index")
    assert all(path in mtmd.open_embeddings("second/index") for path in expected)
    assert len(vectors("second/index")) == 4
    shutil.move("second/index", tmp_path / "alone")
    assert paths(shell, "../alone") == expected


def test_an_index_that_moves_alone_does_not_take_its_new_neighbours(shell, embed, tmp_path):
    embed()
    shutil.copytree("photos", "other/photos")
    shutil.move("index", "other")
    assert paths(shell, "other/index") == [str(tmp_path / "photos" / name) for name in FILES]


def test_files_that_move_alone_keep_their_names(shell, embed, tmp_path, monkeypatch):
    embed()
    shutil.move("photos", "disk/photos", copy_function=shutil.copyfile)
    monkeypatch.chdir("disk")
    assert "0 stored, 4 unchanged" in embed(output="../index")
    assert list(vectors("../index")) == [f"photos/{name}" for name in FILES]
    assert paths(shell, "../index") == [str(tmp_path / "disk/photos" / name) for name in FILES]


@pytest.mark.parametrize("is_mounted", [True, False])
def test_two_files_of_one_name_size_and_time_are_two(embed, tmp_path, monkeypatch, is_mounted):
    for seed, disk in enumerate(("a", "b")):
        (tmp_path / disk).mkdir()
        monkeypatch.chdir(tmp_path / disk)
        noise(64, 64, seed).save("1.bmp")
        os.utime("1.bmp", (5, 5))
        assert "1 stored" in embed(inputs="1.bmp", output="../index")
        if not is_mounted and not seed:
            (tmp_path / disk).rename(tmp_path / "unmounted")
    assert "1 unchanged" in embed(inputs="1.bmp", output="../index")
    assert list(vectors("../index")) == ["1.bmp", str(tmp_path / "b/1.bmp")]


@needs("av")
@needs("pypdfium2")
def test_an_older_folder_gains_words_and_moments(shell, embed):
    Path("photos/a.pdf").write_bytes(pdf_bytes("BT /F1 9 Tf 9 50 Td (Zanzibar) Tj ET"))
    shutil.copy(GOLDEN / "cat-rocket.mp4", "photos")
    embed()
    expected, before = found(shell, "index", "zanzibar"), vectors()
    as_an_earlier_release_wrote_it("index")
    assert not any("snippet" in hit or "seconds" in hit for hit in found(shell, "index", "zanzibar"))
    assert "0 stored, 6 unchanged, 0 skipped, 6 upgraded" in embed()
    assert found(shell, "index", "zanzibar") == expected
    torch.testing.assert_close(vectors(), before)
    Path("index/words.sqlite").unlink()
    assert "1 upgraded" in embed()
    assert found(shell, "index", "zanzibar") == expected


def test_a_moved_project_is_not_misled_by_new_files_in_its_old_place(shell, embed, tmp_path):
    Path("old").mkdir()
    Path("photos").rename("old/photos")
    embed(inputs="old/photos", output="old/index")
    Path("old").rename("new")
    Path("old/photos").mkdir(parents=True)
    for name in FILES:
        noise(40, 40).save(f"old/photos/{name}")
    assert paths(shell, "new/index") == [f"{tmp_path}/new/photos/{name}" for name in FILES]

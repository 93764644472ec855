"""Input listing from stdin and from directories."""

import io
import os
from pathlib import Path

import pytest

import mtmd
from mtmd.jobs.listing import FileLister
from tests.support import CAT, GOLDEN, INPUTS, ROCKET, needs, noise
from tests.tools.media import pdf_bytes, saved, write_video

NAMES = ["a b.png", "фото/猫.jpg", "/photos/heic/it's.heic"]


@pytest.fixture
def set_stdin(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


def list_files(inputs, output=None):
    return list(FileLister({"picture", "video"}).iter_files(inputs, output))


def list_stdin():
    return list_files(["-"], Path("out"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["{}\n", "{}\r\n", "{}\r", '"{}"\r\n', "'{}' \n", "{} \t\n \n"])
def test_stdin_list_accepts_encodings_line_endings_and_quotes(set_stdin, encoding, line):
    set_stdin("".join(map(line.format, NAMES)).encode(encoding))
    assert list_stdin() == NAMES


def test_existing_name_is_not_stripped(set_stdin):
    names = ["%PDF-1.png", "a.png ", '"a.png"', "a\rb.png", " a.png", os.fsdecode(b"\xe9.png")]
    for name in [*names, "a.png"]:
        Path(name).touch()
    set_stdin(os.fsencode("\n".join(names)))
    assert list_stdin() == names


def test_stdin_list_accepts_nul_separators(set_stdin):
    Path("a\n.png").touch()
    set_stdin(b"x\0./b c.png\0a\n.png\0")
    assert list_stdin() == ["x", "./b c.png", "a\n.png"]


def test_file_url_is_listed_as_its_path(set_stdin):
    set_stdin(b"file:///photos/a%20b.png\n")
    assert list_stdin() == ["/photos/a b.png"]


@pytest.mark.parametrize(
    "content",
    [
        *(path.read_bytes() for path in (CAT, ROCKET, GOLDEN / "cat-rocket.mp4")),
        *(saved(noise(64, 64), kind) for kind in ("BMP", "TIFF", "PPM", "GIF", "WEBP")),
        pdf_bytes(""),
    ],
    ids=lambda content: repr(content[:4]),
)
def test_media_on_stdin_gives_one_error_line(set_stdin, shell, tiny_gguf, content):
    set_stdin(content)
    exit_code, _, stderr = shell("mtmd", "embed", "-", "-m", tiny_gguf, "-o", "out")
    assert exit_code == 1
    assert stderr.count("\n") == 1
    assert "not a list of paths" in stderr


def test_each_image_in_a_directory_is_stored_or_reported(shell, tiny_gguf, tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name in ("a.jp2", "a.ico", "a.tga"):
        noise(64, 64).save(directory / name)
    (directory / "a.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    (directory / "no ending").write_bytes(b"\xff\x0a" + bytes(40))
    (directory / "a.dng").write_bytes((INPUTS / "reported" / "photo.dng").read_bytes())
    (directory / "labels.xml").write_text('<?xml version="1.0"?><annotation/>')
    exit_code, _, stderr = shell("mtmd", "embed", directory, "-m", tiny_gguf, "-o", tmp_path / "out")
    assert {Path(name).name for name in mtmd.open_embeddings(tmp_path / "out")} == {"a.jp2", "a.ico", "a.tga"}
    assert exit_code == 1
    assert stderr.count("skipped: ") == 3
    assert stderr.count("is unsupported") == 3


def test_system_directories_are_skipped_unless_named(tmp_path):
    for directory in ("@eaDir/a.jpg", "#recycle", "$Recycle.Bin/S-1-5", "__MACOSX", "recycled"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.jpg").touch()
    inputs = [str(tmp_path), str(tmp_path / "#recycle")]
    assert list_files(inputs) == [f"{tmp_path}/recycled/a.jpg", f"{tmp_path}/#recycle/a.jpg"]


@needs("av")
def test_video_is_distinguished_from_code_with_the_same_suffix(tmp_path):
    videos = {"a.ts": "ts", "b.m2t": "ts", "c.MOD": "mpg", "d.VOB": "vob", "e.MTS": "m2ts", "f.TOD": "ts"}
    for name, kind in videos.items():
        clip = write_video(
            tmp_path / f"x.{kind}", [noise(64, 64)], 25, codec="mpeg2video", settings={"g": "1"}
        )
        clip.rename(tmp_path / name)
    for name in ("index.ts", "index.mts", "go.mod"):
        (tmp_path / name).write_text("G" * 2000)
    assert [Path(path).name for path in list_files([str(tmp_path)])] == list(videos)

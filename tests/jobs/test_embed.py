"""`mtmd embed` into an index, and `open_embeddings`."""

import errno
import io
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ImageCms
from safetensors.numpy import load_file

import mtmd
from mtmd.embedding.storage import check_range
from mtmd.index import writer
from tests.support import GOLDEN, TALL, WIDE, mean_cosine, needs, noise, relative_error, rewrite_gguf
from tests.tools import folders


@pytest.fixture
def embed(shell, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model=tiny_gguf):
        exit_code, _, stderr = shell(
            "mtmd", "embed", "-m", model, "-o", "out", "--precision", "float32", *arguments
        )
        return exit_code, stderr

    return run


def test_names_keep_the_argument_spelling(embed, encoder, monkeypatch):
    names = [
        "./in/a, b.PNG",
        "./in/deep/猫.jpg",
        "./in/no ending",
        os.fsdecode(b"./in/\xff\n.png"),
        "listed.png",
    ]
    Path("in/deep").mkdir(parents=True)
    for seed, name in enumerate(names):
        noise(96, 64, seed).save(name, "PNG")
    shutil.copy(WIDE, "in/.hidden.png")
    Path("in/caption.txt").write_text("a cat")
    Path("in/deep/loop").symlink_to("..")
    os.mkfifo("in/pipe")
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbflisted.png\r\n\n./in/no ending\n"))
    )

    assert embed("./in", "-", WIDE)[0] == 0
    stored = mtmd.open_embeddings("out")
    assert set(stored) == {*names, str(WIDE)}
    assert folders.lines_in(Path("out")) == len(stored) == 6
    for name in names:
        assert relative_error(stored[name], encoder.encode(name)) < 1e-5
    assert relative_error(pickle.loads(pickle.dumps(stored))[WIDE], np.load(GOLDEN / "wide.npy")) < 1e-3
    assert stored.get("absent.png") is None


def test_only_new_and_changed_files_are_embedded(embed, encoder):
    folders.fill(Path("in"), 4)
    assert "4 stored, 0 unchanged" in embed("in")[1]
    assert "0 stored, 4 unchanged" in embed("in")[1]
    noise(64, 64, 77).save("in/00000.png", compress_level=0)  # of the same size
    noise(64, 64, 78).save("in/new.png")
    assert "2 stored, 3 unchanged" in embed("in")[1]
    assert relative_error(mtmd.open_embeddings("out")["in/00000.png"], encoder.encode("in/00000.png")) < 1e-5


def test_invalid_file_is_reported_and_skipped(embed):
    valid_names = folders.fill(Path("in"), 5, broken_every=2)
    exit_code, stderr = embed("in", "absent.png", "-q")
    assert exit_code == 1
    assert sorted(line.split(": ")[1] for line in stderr.splitlines()) == [
        "absent.png",
        "in/00001.png",
        "in/00003.png",
    ]
    assert set(mtmd.open_embeddings("out")) == valid_names


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_corrupted_file_loses_its_embedding(embed, kept_bytes):
    folders.fill(Path("in"), 2)
    embed("in")
    os.truncate("in/00000.png", kept_bytes)
    assert embed("in")[0] == 1
    assert embed("in")[0] == 1
    assert folders.lines_in(Path("out")) == 3
    assert list(mtmd.open_embeddings("out")) == ["in/00001.png"]


def test_broken_link_is_reported_and_empty_run_fixes_no_settings(embed):
    Path("in").mkdir()
    Path("in/disk").symlink_to("absent")
    assert "in/disk: no such file" in embed("in")[1]
    assert embed(WIDE, "--pool", "mean")[0] == 0


@pytest.mark.parametrize(
    "flags", [["-o", "x.npz"], ["-o", "x.npy", "--dtype", "bfloat16"], ["--ray-workers", 2]]
)
def test_invalid_flags_are_usage_errors(embed, flags):
    assert embed(WIDE, *flags)[0] == 2


def test_input_is_not_parsed_as_ray_address(embed, monkeypatch):
    monkeypatch.delattr("mtmd.cli.embed._to_folder")
    assert "put --ray after the inputs" in embed("--ray", WIDE, TALL)[1]


@needs("pypdfium2")
@pytest.mark.parametrize("name", ["a.pdf", "a.tiff"])
def test_pages_follow_their_document(embed, name):
    def write_document(count):
        noise(64, 96).save(name, save_all=True, append_images=[noise(64, 96, n) for n in range(1, count)])

    write_document(3)
    assert "1 stored" in embed(name, "--pages", 2, "--image-max-tokens", 20)[1]
    assert "2 stored, 1 unchanged" in embed(name, f"{name}#page=3", "--image-max-tokens", 20)[1]
    write_document(2)
    embed(name, "--image-max-tokens", 20)
    assert sorted(mtmd.open_embeddings("out")) == [f"{name}#page=1", f"{name}#page=2"]


@needs("av")
def test_video_keeps_its_timestamps(embed, encoder):
    embed(clip := GOLDEN / "cat-rocket.mp4")
    assert mtmd.open_embeddings("out")[clip].layout == encoder.encode(mtmd.Video(clip)).layout


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_and_pool(embed, encoder, dtype):
    embed(WIDE, "--dtype", dtype, "--pool", "mean")
    stored, expected = mtmd.open_embeddings("out")[WIDE], encoder.encode(WIDE)
    assert stored.values.dtype == torch.float32
    assert stored.pool == "mean"
    assert stored.grid == expected.grid
    assert mean_cosine(stored, expected.values.mean(0, keepdim=True)) > 0.9999
    assert Path("out/shard-000000.safetensors").stat().st_size < 2 * encoder.width + 100


def test_float16_rejects_out_of_range_values():
    with pytest.raises(mtmd.MediaError, match="100000 is too large for float16"):
        check_range(torch.tensor([[1.0, -1e5]]), "float16")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "float16"], "dtype was float32, and is now float16"),
        (["--pool", "mean"], "pool was None"),
        (["--image-max-tokens", 9], "max_tokens"),
        (["--precision", "int8"], "precision"),
        (["--override", "merger_norm=rms"], "merger_norm"),
        (["--no-to-srgb"], "to_srgb"),
    ],
)
def test_different_settings_are_rejected(embed, flags, cause):
    embed(WIDE)
    exit_code, stderr = embed(TALL, *flags)
    assert exit_code == 1
    assert len(mtmd.open_embeddings("out")) == 1
    assert cause in stderr


def test_index_resumes_with_its_stored_settings(embed, tiny_gguf):
    embed(WIDE, "--no-to-srgb", "--override", "merger_norm=rms")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    noise(64, 64).save("tagged.png", icc_profile=red_for_blue)
    assert embed("tagged.png")[0] == 0
    reference_encoder = mtmd.load(
        tiny_gguf, precision="float32", to_srgb=False, overrides={"merger_norm": "rms"}
    )
    assert (
        relative_error(mtmd.open_embeddings("out")["tagged.png"], reference_encoder.encode("tagged.png"))
        < 1e-5
    )


def test_path_spellings_of_one_file_share_an_entry(embed, encoder, tmp_path, monkeypatch):
    folders.fill(Path("in"), 3)
    assert "3 stored, 0 unchanged" in embed("in", "./in", tmp_path / "in")[1]
    noise(64, 64, 77).save("in/00000.png")
    folders.fill(Path("other/in"), 1)
    monkeypatch.chdir("in")
    assert "1 stored, 2 unchanged" in embed(".", "-o", "../out")[1]
    monkeypatch.chdir("../other")
    assert "1 stored" in embed(tmp_path / "other/in", "-o", "../out")[1]
    stored, changed = mtmd.open_embeddings("../out"), tmp_path / "in/00000.png"
    assert list(stored) == [*(f"in/0000{n}.png" for n in range(3)), str(tmp_path / "other/in/00000.png")]
    assert relative_error(stored[changed], encoder.encode(changed)) < 1e-5


def test_relative_name_collision_keeps_both_files(embed, encoder, tmp_path, monkeypatch):
    files = [tmp_path / "project" / year / "a.png" for year in ("2023", "2024")]
    for seed, file in enumerate(files):
        file.parent.mkdir(parents=True)
        noise(64, 64, seed).save(file)
    for counts in ("1 stored", "1 unchanged"):
        for file in files:
            monkeypatch.chdir(file.parent)
            assert counts in embed("a.png", "-o", "../out")[1]
    stored = mtmd.open_embeddings("../out")
    assert list(stored) == ["a.png", str(files[1])]
    assert all(relative_error(stored[file], encoder.encode(file)) < 1e-5 for file in files)
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy") / "2023")
    noise(64, 64, 77).save("a.png")
    embed("a.png", "-o", "../out")
    assert list(mtmd.open_embeddings("../out")) == ["a.png", str(tmp_path / "copy/2024/a.png")]


def test_model_is_identified_by_its_weights(embed, tiny_gguf, tiny_folder):
    embed(WIDE)
    assert embed(TALL, "--precision", "auto", model=tiny_folder)[0] == 0
    other = rewrite_gguf(tiny_gguf, "tiny.gguf", tensors={"v.blk.1.attn_sinks": np.ones(4)})
    assert "made with another model" in embed(TALL, model=other)[1]


def test_foreign_directory_is_not_modified(embed):
    folders.fill(Path("out"), 1)
    assert "holds other files" in embed(WIDE)[1]
    assert [path.name for path in Path("out").iterdir()] == ["00000.png"]


def test_concurrent_writer_is_rejected(embed, tiny_gguf):
    embed(WIDE)
    with writer.open_writer(Path("out")):
        second = subprocess.run(
            [folders.MTMD, "embed", TALL, "-m", tiny_gguf, "-o", "out"], capture_output=True
        )
    assert second.returncode == 1
    assert len(mtmd.open_embeddings("out")) == 1
    assert b"another mtmd embed is writing" in second.stderr


def test_truncated_journal_resumes(embed):
    folders.fill(Path("in"), 3)
    embed("in")
    shutil.copytree("out", "clean")
    content = Path("out/index.jsonl").read_bytes()
    for end in (0, 1, content.index(b"\n"), content.index(b"\n") + 1, len(content) // 2, len(content) - 1):
        Path("out/index.jsonl").write_bytes(content[:end])
        for shard in Path("clean").glob("shard-*"):
            shutil.copy(shard, "out")
        (temporary := Path("out", f".{'0' * 32}.tmp")).touch()
        assert len(mtmd.open_embeddings("out")) == content[: end + 1].count(b"\n")
        assert embed("in")[0] == 0
        assert not temporary.exists()
        folders.assert_same_set("out", "clean")


@pytest.mark.parametrize("syncs", range(7))
def test_full_disk_at_any_sync_loses_nothing(embed, monkeypatch, syncs):
    folders.fill(Path("in"), 6)
    embed("in", "-o", "clean")
    remaining_syncs = iter(range(syncs))

    def fail_sync(_):
        if next(remaining_syncs, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patches:
        patches.setattr(writer, "_SHARD_ITEMS", 2)
        patches.setattr(os, "fsync", fail_sync)
        exit_code, stderr = embed("in")
    assert exit_code == 1
    assert stderr.count("No space left") == 1
    assert embed("in")[0] == 0
    folders.assert_same_set("out", "clean")


@pytest.mark.slow
def test_run_killed_twice_matches_clean_run(embed, tiny_gguf):
    valid_names = folders.fill(Path("in"), 400, broken_every=90, side=224)
    embed("in", "-o", "clean")
    for _ in range(2):
        child = folders.start("embed", "in", "-m", tiny_gguf, "-o", "out", "--precision", "float32", "-t", 1)
        folders.wait_for_more(child, Path("out"))
        folders.kill_with_its_children(child)
    assert 0 < len(mtmd.open_embeddings("out")) < len(valid_names)
    embed("in")
    assert folders.lines_in(Path("out")) == len(valid_names)
    folders.assert_same_set("out", "clean")


def test_missing_shard_raises_and_is_recomputed(embed):
    embed(WIDE)
    Path("out/shard-000000.safetensors").unlink()
    with pytest.raises(mtmd.MediaError, match="run mtmd embed again"):
        mtmd.open_embeddings("out")[WIDE]
    assert "1 stored" in embed(WIDE)[1]
    assert len(mtmd.open_embeddings("out")[WIDE]) > 1


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("mtmd.json", '"version": 1', '"version": 5', "needs a newer mtmd"),
        ("mtmd.json", "{", "", "mtmd.json is damaged"),
        ("index.jsonl", "shard-", "../shard-", "line 1 is damaged"),
    ],
)
def test_damaged_index_error_names_the_cause(tmp_path, file, old, new, cause):
    path = shutil.copytree(GOLDEN / "folder-v1", tmp_path / "out") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(mtmd.MediaError, match=cause):
        mtmd.open_embeddings(path.parent)


def test_version_1_index_opens_and_accepts_new_items(embed):
    stored = mtmd.open_embeddings(GOLDEN / "folder-v1")
    assert list(stored) == ["wide.png", "tall.png"]
    assert relative_error(stored["tall.png"], np.load(GOLDEN / "tall.npy")) < 1e-3
    shutil.copytree(GOLDEN / "folder-v1", "out")
    assert embed(WIDE, "--dtype", "float16")[0] == 0
    assert len(mtmd.open_embeddings("out")) == 3


def test_float32_index_resumes_in_float32(embed):
    shutil.copytree(GOLDEN / "folder-v1", "out")
    assert embed(WIDE, "--dtype", "float16", "--precision", "auto")[0] == 0
    assert json.loads(Path("out/mtmd.json").read_text())["settings"]["precision"] == "float32"
    assert len(mtmd.open_embeddings("out")) == 3


def test_int16_index_resumes_without_int16_kernels(embed, encoder):
    embed(WIDE, "--precision", "int16")
    assert embed(TALL, "--precision", "auto", "--kernels", "torch")[0] == 0
    assert relative_error(mtmd.open_embeddings("out")[str(TALL)], encoder.encode(TALL)) < 1e-5


def test_index_is_readable_without_mtmd(embed):
    embed(WIDE)
    [entry] = map(json.loads, Path("out/index.jsonl").read_text().splitlines())
    assert (
        relative_error(load_file(f"out/{entry['shard']}")[entry["key"]], np.load(GOLDEN / "wide.npy")) < 1e-3
    )

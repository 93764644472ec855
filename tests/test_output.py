"""Every writer replaces only what mtmd wrote, of the same kind, and nothing that it reads."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import mtmd
from mtmd.index import tables
from mtmd.index.writer import open_writer
from mtmd.jobs.journal.inputs import FileVersion
from mtmd.output import INTERNAL, write_whole
from mtmd.urls import without_secrets
from tests.support import CAT, TALL, WIDE, needs, rewrite_gguf
from tests.tools import folders


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def embed(shell, tiny_gguf):
    return lambda *arguments: shell("mtmd", "embed", *arguments, "-m", tiny_gguf, "--pool", "mean")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(run, name, cause):
    before = contents()
    code, _, err = run()
    assert (code, f"{name}: not replaced, since {cause}" in err) == (1, True), err
    assert contents() == before


def test_convert_keeps_its_source_by_any_name(shell, tiny_gguf):
    Path("models").mkdir()
    shell("mtmd", "convert", tiny_gguf, "-o", output := "models/mmproj-f32.gguf")
    Path("link.gguf").symlink_to(output)
    for source in ("models", f"~/{output}", "link.gguf"):
        assert_refused(
            lambda s=source: shell("mtmd", "convert", s, "-o", output), output, "this run reads it"
        )
    assert shell("mtmd", "convert", tiny_gguf, "-o", output, "--type", "f16")[0] == 0


def test_a_checkpoint_that_mtmd_did_not_write_stays(shell, embed, tiny_gguf, tiny_folder, text_gguf):
    shard = next(Path(shutil.copytree(tiny_folder, "source")).glob("*.safetensors"))
    model = mtmd.load_model(tiny_folder)
    model.save("ours.gguf")
    stamped = rewrite_gguf("ours.gguf", "stamped.gguf", {"general.author": "someone"})
    for name in (shard, shutil.copy(tiny_gguf, "a.gguf"), shutil.copy(text_gguf, "b.gguf"), stamped):
        assert_refused(
            lambda n=name: shell("mtmd", "convert", "source", "-o", n), name, "it is not an mmproj"
        )
        with pytest.raises(mtmd.CheckpointError, match="not replaced"):
            model.save(name)
    assert_refused(lambda: embed(CAT, "-o", shard), shard, "it is not an embedding")


def test_a_whole_model_with_our_mark_in_its_config_stays(tiny):
    (model := mtmd.load_model(tiny("qwen3vl")[0])).save("tuned")
    shutil.copy(tiny("qwen3vl")[0] / "model.safetensors", "tuned")
    with pytest.raises(mtmd.CheckpointError, match="not replaced"):
        model.save("tuned")


@pytest.mark.parametrize(
    ("inputs", "output", "name", "write"),
    [
        ([CAT], "x.npy", "x.npy", lambda name: np.save(name, np.ones(3))),
        ([CAT], "x.safetensors", "x.safetensors", lambda name: save_file({"values": np.ones(3)}, name)),
        ([CAT, WIDE], "x.npy", "x.npy", lambda name: np.save(name, np.ones((2, 3)))),
        ([CAT, WIDE], "x.npy", "x.names.json", lambda name: Path(name).write_text('["cat", "dog"]')),
        pytest.param(
            [CAT], "x.parquet", "x.parquet", lambda name: Path(name).write_text("a"), marks=needs("pyarrow")
        ),
    ],
)
def test_embed_replaces_only_its_own(embed, inputs, output, name, write):
    assert (embed(*inputs, "-o", output)[0], embed(*inputs, "-o", output)[0]) == (0, 0)
    write(name)
    assert_refused(lambda: embed(*inputs, "-o", output), name, "it is not")


def test_a_matrix_from_before_the_mark_is_known_by_its_names(embed):
    np.save("x.npy", np.ones((1, 3)))
    Path("x.names.json").write_text(json.dumps({"format": "mtmd-vectors", "version": 1, "names": ["a"]}))
    assert (embed(CAT, WIDE, "-o", "x.npy")[0], len(np.load("x.npy"))) == (0, 2)


def test_a_matrix_behind_a_link_has_its_names_at_both_ends(embed):
    embed(CAT, WIDE, "-o", "real.npy")
    Path("link.npy").symlink_to("real.npy")
    embed(TALL, CAT, "-o", "link.npy")
    for name in ("real", "link"):
        assert json.loads(Path(f"{name}.names.json").read_text())["names"] == [str(TALL), str(CAT)]
    embed(CAT, "-o", "link.npy")
    assert not list(Path().glob("*.json"))


def test_a_plot_replaces_only_a_plot_that_it_does_not_read(shell, tiny_gguf):
    def plot(source, name):
        return lambda: shell("mtmd", "inspect", tiny_gguf, source, "--plot", name, "--image-max-tokens", 9)

    assert (plot(TALL, "plot.png")()[0], plot(TALL, "plot.png")()[0]) == (0, 0)
    assert_refused(plot("plot.png", "plot.png"), "plot.png", "this run reads it")
    assert_refused(plot(TALL, shutil.copy(CAT, "photo.png")), "photo.png", "it is not a plot")


def test_a_table_is_held_until_it_is_written(embed, tiny_gguf, monkeypatch):
    def write(*given, write=tables._write_npy):
        command = [sys.executable, "-m", "mtmd", "embed", TALL, CAT, "-m", tiny_gguf, "--pool", "mean"]
        seconds.append(subprocess.run([*command, "-o", "x.npy"], capture_output=True, text=True).stderr)
        write(*given)

    seconds = []
    monkeypatch.setattr(tables, "_write_npy", write)
    assert embed(CAT, WIDE, "-o", "x.npy")[0] == 0
    assert "another mtmd embed is writing it" in seconds[0]


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_leaves_a_matrix_and_never_another_ones_names(embed, monkeypatch):
    folders.fill(Path("in"), 3)
    for fatal in count():
        embed(CAT, WIDE, "-o", "x.npy")
        steps = count()

        def step(change, steps=steps, fatal=fatal):
            def changed(name, *arguments, **options):
                is_work_file = os.fspath(name).endswith((".lock", ".tmp")) and not arguments
                if not is_work_file and next(steps) >= fatal:
                    raise Killed
                return change(name, *arguments, **options)

            return changed

        with monkeypatch.context() as patch:
            for call in (os.replace, os.unlink, os.rmdir):
                patch.setattr(os, call.__name__, step(call))
            try:
                embed("in", "-o", "x.npy")
                break
            except Killed:
                pass
        rows, names = len(np.load("x.npy")), Path("x.names.json")
        assert not names.exists() or len(json.loads(names.read_text())["names"]) == rows
        assert embed("in", "-o", "x.npy")[0] == 0
        assert sorted(path.name for path in Path().iterdir()) == ["in", "x.names.json", "x.npy"]
    assert fatal > 7


def test_writers_of_one_file_take_turns():
    def add_one(_):
        with write_whole("count", INTERNAL) as draft:
            draft.write_text(str(int(Path("count").read_text()) + 1))

    Path("count").write_text("0")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(40)))
    assert contents() == {Path("count"): b"40"}


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:p@ss@host/a.png", "https://host/a.png"),
        ("https://host/a b.png?X-Amz-Date=1&X-Amz-Signature=f00#page=2", "https://host/a b.png#page=2"),
        ("https://host/a.png?sv=2024&se=2026&sig=abc%3D", "https://host/a.png"),
        ("https://host/a.png?ex=1&hm=" + "0f" * 32, "https://host/a.png"),
        ("https://host/a.png?disposition=attachment; filename=a b.png&Signature=f00", "https://host/a.png"),
        ("https://host/a#access_token=abc", "https://host/a"),
        ("https://host/a@2x.png?w=300&id=" + "0f" * 16, None),
    ],
)
def test_a_url_loses_its_secrets(url, public):
    assert without_secrets(url) == (public or url)
    assert str(mtmd.MediaError(f"{url}: why?")) == f"{public or url}: why?"


@pytest.mark.parametrize("password", ["secret", "secret/secret", "1secret/secret"])
def test_a_password_is_not_printed(embed, password):
    code, _, err = embed(f"http://me:{password}@127.0.0.1/a.png", "-o", "out")
    assert (code, "with a user name" in err, "secret" in err) == (1, True, False)


def test_downloads_that_differ_only_in_their_signed_queries_get_a_name_each(tmp_path):
    with open_writer(tmp_path / "index") as writer:
        names = [
            writer.identify_input(f"https://host/get?token={n}", FileVersion(9, crc)).name
            for n, crc in enumerate([1, 2, 1, 2])
        ]
    assert names == ["https://host/get", "https://host/get?crc32=00000002"] * 2

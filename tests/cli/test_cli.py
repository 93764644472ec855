import argparse
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import mtmd
from mtmd.cli.ask import split_inputs
from tests.support import CAT, GOLDEN, INPUTS, WIDE, noise, relative_error
from tests.tools.folders import MTMD


@pytest.mark.parametrize(
    ("inputs", "flags", "expected"),
    [
        (["a.png", "What is it?"], {}, (["a.png"], "What is it?")),
        (["a.png", "Describe"], {}, (["a.png"], "Describe")),
        (["a.png", "slip.JPG"], {}, (["a.png", "slip.JPG"], None)),
        (["https://example.com/photo?w=600"], {}, (["https://example.com/photo?w=600"], None)),
        (["What is in a.png"], {}, ([], "What is in a.png")),
        (["my photo, cropped"], {}, (["my photo, cropped"], None)),
        (["a b"], {"prompt": "Hi"}, (["a b"], "Hi")),
        (["x" * 5000], {}, ([], "x" * 5000)),
        ([], {"image": ["a,b", "my photo, cropped"]}, (["a", "b", "my photo, cropped"], None)),
    ],
)
def test_media_and_prompt_are_told_apart(tmp_path, monkeypatch, inputs, flags, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my photo, cropped").touch()
    assert (
        split_inputs(argparse.Namespace(**{"inputs": inputs, "prompt": None, "image": []} | flags))
        == expected
    )


@pytest.mark.parametrize("name", ["x.npy", "x.safetensors"])
def test_embed(shell, tiny_gguf, tmp_path, name):
    code, out, _ = shell(
        "mtmd", "embed", WIDE, "-m", tiny_gguf, "-o", tmp_path / name, "--precision", "float32"
    )
    values = np.load(tmp_path / name) if name == "x.npy" else mtmd.Embedding.load(tmp_path / name)
    assert (code, out) == (0, "")
    assert relative_error(values, np.load(GOLDEN / "wide.npy")) < 1e-3


def test_inspect(shell, tiny_gguf):
    code, out, _ = shell("mtmd", "inspect", tiny_gguf, CAT, "--image-max-tokens", 30, "--tensors")
    facts = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert code == 0
    assert (facts["head_size"], facts["tokens"], facts["tensors"]) == ("64", "24", "94 (94 F32)")
    assert facts["v.blk.1.attn_sinks"].split() == ["F32", "[4]"]
    assert facts["kernels"].startswith(mtmd.load(tiny_gguf).kernels)


def test_inspect_gives_the_grid_of_an_overview_that_has_its_own(shell, tiny, tmp_path):
    folder = tiny("minicpm")[0]
    mtmd.read_image(CAT).resize((900, 500)).save(picture := tmp_path / "large.png")
    _, rows, cols = mtmd.load(folder).encode(picture).layout.segments[0].grid
    assert f" {rows} x {cols} patches\n" in shell("mtmd", "inspect", folder, picture)[1]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["mtmd-cli", "absent.png", "What is it?"], "absent.png: no such file"),
        (["mtmd-cli", "slip.png"], "slip.png: no such file"),
        (["mtmd-cli", "two\nlines.png", "Hi"], r"two\nlines.png: no such file"),
        (["mtmd-cli", __file__, "What is it?"], "not a picture"),
        (["mtmd-cli", CAT, "Hi", "-m", "absent.gguf"], "absent.gguf: no such file"),
        (["mtmd", "embed", CAT, "-m", CAT, "-o", "x.npy"], "not a GGUF file"),
        (["mtmd", "embed", CAT, "-m", CAT, "-o", "absent/x.npy"], "cannot write"),
        (["mtmd", "inspect", CAT], "not a GGUF file"),
    ],
)
def test_an_error_is_one_line_and_exit_code_1(shell, command, cause):
    code, out, err = shell(*command)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "command", [["mtmd"], ["mtmd", "embed", "a.png"], ["mtmd-cli", "--image-max-tokens", "0", "Hi"]]
)
def test_wrong_usage_is_exit_code_2(shell, command):
    assert shell(*command)[0] == 2


def test_ctrl_c_stops_an_encode_and_leaves_no_file(tiny_gguf, tmp_path):
    noise(64, 64).save(picture := tmp_path / "a.png")
    arguments = ["embed", picture, "-m", tiny_gguf, "-o", tmp_path / "x.npy", "--image-min-tokens", "8000"]
    program = (
        "import signal, sys, mtmd.progress, mtmd.cli.main; mtmd.progress._DELAY_SECONDS = 0; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(mtmd.cli.main.main())"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments], stderr=subprocess.PIPE, text=True
    ) as child:
        seen = ""
        while "encoding" not in seen and (character := child.stderr.read(1)):
            seen += character
        child.send_signal(signal.SIGINT)
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == 130
    assert list(tmp_path.iterdir()) == [picture]


@pytest.mark.slow
def test_a_quiet_answer_leaves_stderr_empty(tiny):
    command = [MTMD.with_name("mtmd-cli"), WIDE, "Hi", "-m", tiny("qwen35")[0], "-n", "3", "-q"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stdout), result.stderr) == (0, 4, "")


def test_videos_and_pictures_keep_the_order_of_their_flags(shell, tiny, monkeypatch):
    given, stream, clip = [], mtmd.Chat.stream, INPUTS / "animated.gif"
    monkeypatch.setattr(
        mtmd.Chat, "stream", lambda *call, **more: given.extend(call[2]) or stream(*call, **more)
    )
    shell(
        "mtmd-cli",
        "--video",
        clip,
        "--image",
        WIDE,
        "--video",
        clip,
        "-m",
        tiny("qwen3vl")[0],
        "-p",
        "Hi",
        "-n",
        1,
    )
    assert [isinstance(media, mtmd.Video) for media in given] == [True, False, True]


def test_a_frame_rate_makes_an_animation_a_video(shell, tiny_gguf):
    assert "of a clip" in shell("mtmd", "inspect", tiny_gguf, INPUTS / "animated.gif", "--video-fps", 2)[1]


def test_an_output_keeps_its_mode_and_is_neither_special_nor_the_source(shell, tiny_gguf, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.gguf")
    (private := tmp_path / "private.gguf").touch(0o600)
    assert "not a regular file" in shell("mtmd", "convert", tiny_gguf, "-o", pipe)[2]
    assert shell("mtmd", "convert", tiny_gguf, "-o", private)[0] == 0
    assert private.stat().st_mode & 0o777 == 0o600
    assert "this run reads it" in shell("mtmd", "convert", private, "-o", private)[2]

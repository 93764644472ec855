"""What a new user types."""

import io
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mtmd
from mtmd.cli import typed_paths
from tests.support import TALL, WIDE
from tests.tools.folders import MTMD


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my photos").mkdir()
    for name, source in {"cat.png": TALL, "my photos/a b.png": TALL, "my photos/c.png": WIDE}.items():
        shutil.copy(source, name)
    return "-m", tiny("qwen3vl")[0], "-n", 4, "--temp", 0


@pytest.fixture
def asked(monkeypatch):
    """Each turn's question and number of media."""
    turns, stream = [], mtmd.Chat.stream

    def watched(chat, messages, media, **options):
        turns.append((messages[-1]["content"].replace("<__media__>", ""), len(media)))
        return stream(chat, messages, media, **options)

    monkeypatch.setattr(mtmd.Chat, "stream", watched)
    return turns


@pytest.mark.parametrize(
    "typed",
    [
        ["cat.png", "What", "is", "this"],
        ["What is this", "cat.png"],
        ["What", "is", "this", "cat.png"],
        ["cat.png", "-f", "prompt.txt"],
    ],
)
def test_a_question_is_found_wherever_it_plainly_is(shell, model, asked, typed):
    Path("prompt.txt").write_bytes(b"\xef\xbb\xbfWhat is this\r\n")
    assert (shell("mtmd-cli", *typed, *model)[0], asked) == (0, [("What is this", 1)])


@pytest.mark.parametrize(
    ("typed", "code", "message"),
    [
        (["mtmd-cli", "cat.pgn", "What", "is", "this"], 1, "cat.pgn: no such file"),
        (["mtmd-cli", "cat.png", "dog", "Compare them"], 1, "dog: no such file"),
        (["mtmd-cli", "cat.png", "my/dog.pgn"], 1, "dog.pgn: no such file"),
        (["mtmd-cli", "cat.png", "What is this?", "Be brief."], 2, "put the question in quotes"),
        (["mtmd-cli", "Is", "cat.png", "a", "cat"], 2, "put the question in quotes"),
        (["mtmd-cli", "cat.png", "-f", "none.txt"], 1, "none.txt: cannot read it as a prompt"),
        (["mtmd-cli", "cat.png", "-f", "cat.png"], 1, "as a prompt in UTF-8"),
        (["mtmd-cli", "--imgae", "cat.png"], 2, "did you mean --image?"),
        (["mtmd-cli", "--temperature=0"], 2, "did you mean --temp?"),
        (["mtmd-cli", "-mmproj", "x"], 2, "did you mean --mmproj?"),
        (["mtmd-cli", "--precision", "float"], 2, "did you mean float32?"),
        (["mtmd", "serach"], 2, "did you mean search?"),
        (["mtmd", "cat.png", "What?"], 2, "use mtmd-cli"),
        (["mtmd", "convert", "x", "--ouptut", "y"], 2, "did you mean --output?"),
    ],
)
def test_a_slip_is_named(shell, model, typed, code, message):
    found, _, err = shell(*typed, *(model if typed[0] == "mtmd-cli" else ()))
    assert (found, message in err) == (code, True), err


def test_the_chat_takes_patterns_and_questions_and_names_its_model(shell, model, asked, monkeypatch):
    typed = (
        "/image my photos/*.png Which is larger?",
        "/clear",
        "/image cat.png 'my photos/a b.png' Why?",
        "/imgae x",
        "/image *.jpg What?",
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    _, _, err = shell("mtmd-cli", *model)
    assert asked == [("Which is larger?", 2), ("Why?", 2)]
    assert err.startswith(f"{model[1].name} reads text, pictures, documents and video")
    assert "there is no command /imgae; did you mean /image?" in err
    assert "error: *.jpg" in err


@pytest.mark.parametrize(
    "rest", ["nope.wav What?", '"my dog.png" Which?', "my\\ dog.png Which?", "nope/* Hi"]
)
def test_a_mistyped_second_file_is_not_taken_for_the_question(model, rest):
    with pytest.raises(mtmd.MediaError, match="no such file"):
        typed_paths.files_and_question(f"cat.png {rest}")


def test_completions_replace_the_last_word(model):
    lines = (
        "/im",
        "/image c",
        "/image my",
        "/image my photos/a",
        "/image my photos/a b",
        "/image cat.png ca",
        "/image x",
    )
    assert [typed_paths.completions(line, ["/image", "/quit"]) for line in lines] == [
        ["/image "],
        ["cat.png "],
        ["my photos/"],
        ["photos/a b.png "],
        ["b.png "],
        ["cat.png "],
        [],
    ]


@pytest.mark.slow
def test_tab_completes_in_a_terminal(model):
    pytest.importorskip("readline")
    ours, theirs = os.openpty()

    def wait_for(text, seen=b""):
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    command = [MTMD.with_name("mtmd-cli"), *map(str, model)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as child:
        try:
            wait_for(b"> ")
            os.write(ours, b"/im\tmy\ta\t\n")
            wait_for(b"1 to go with your next message")
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)

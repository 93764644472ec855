"""The commands among pipes, URLs, terminals and signals."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import mtmd
from mtmd import progress
from mtmd.cli import typed
from tests.support import CAT, GOLDEN, TALL, WIDE, needs, relative_error
from tests.tools.folders import MTMD
from tests.tools.media import pdf_bytes


@pytest.fixture
def ask(shell, tiny):
    return lambda *given: shell("mtmd-cli", *given, "-m", tiny("qwen3vl")[0], "--temp", 0, "-n", 8, "-q")


@pytest.fixture
def pipe(monkeypatch):
    """Put a pipe that holds some bytes on stdin."""
    with contextlib.ExitStack() as stack:

        def fill(content, stays_open=False):
            reading, writing = os.pipe()
            writer = stack.enter_context(os.fdopen(writing, "wb", buffering=0))
            writer.write(content)
            if not stays_open:
                writer.close()
            monkeypatch.setattr(sys, "stdin", stack.enter_context(os.fdopen(reading)))

        yield fill


@pytest.fixture
def small(tmp_path):
    mtmd.read_image(CAT).resize((96, 64)).save(tmp_path / "small.png")
    return tmp_path / "small.png"


def test_a_dash_reads_media_from_stdin(ask, shell, pipe, small, encoder, tiny_gguf, tmp_path):
    expected = ask(small, "What?")
    assert expected != ask("What?")
    for arguments in (("-", "What?"), ("--image", "-", "-p", "What?")):
        pipe(small.read_bytes())
        assert ask(*arguments) == expected
    pipe(small.read_bytes())
    shell("mtmd", "embed", "-", "-m", tiny_gguf, "-o", tmp_path / "x.npy", "--precision", "float32")
    assert relative_error(np.load(tmp_path / "x.npy"), encoder.encode(small)) < 1e-5
    pipe(b"")
    assert "nothing came" in ask("-", "What?")[2]
    assert ask("-")[0] == 2


def test_piped_data_is_neither_ignored_in_silence_nor_taken_from_a_script(ask, pipe, small, monkeypatch):
    pipe(b"the next line of a loop\n")
    code, _, err = ask("What?")
    assert (code, err.count("stdin is not read"), sys.stdin.read()) == (0, 1, "the next line of a loop\n")
    with small.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "stdin is not read" in ask("What?")[2]
    for stays_open in (False, True):
        pipe(b"", stays_open)
        assert ask("What?")[::2] == (0, "")
    pipe(small.read_bytes())
    assert ask() == (
        1,
        "",
        'error: stdin holds a file, not messages; to ask about it, run mtmd-cli - "PROMPT"\n',
    )


def test_a_message_that_starts_with_a_pictures_path_gets_a_hint(ask, pipe, small):
    spaced = small.rename(small.with_name("my cat.png"))
    pipe(f"'{spaced}' what is it?\n{spaced}\nabsent.png what is it?\n".encode())
    assert ask()[2].count(f"type /image {spaced}") == 2


@pytest.mark.parametrize(("command", "output"), [(["embed"], "out"), (["ask", "-p", "Hi", "-n", 1], "a.csv")])
def test_a_signed_url_is_never_stored_or_printed_and_still_resumes(
    shell, site, tiny, tmp_path, command, output
):
    def run(signature, *paths):
        urls = [f"{site}/{path}Signature={signature}" for path in paths]
        flags = "-m", tiny("qwen3vl")[0], "-o", tmp_path / output, "--image-max-tokens", 9
        return shell("mtmd", *command, *urls, *flags)[2]

    first = run("hush1", "a.png?", "a.png?tall&", "absent?", "text?")
    assert ("2 stored, 0 unchanged, 2 skipped" in first, "hush" in first) == (True, False)
    assert "0 stored, 2 unchanged" in run("hush2", "a.png?tall&", "a.png?")
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        content = pdf_bytes("", "0 0 50 50 re f") if self.path == "/two.pdf" else WIDE.read_bytes()
        content = TALL.read_bytes() if "?tall" in self.path else b"text" if "/text" in self.path else content
        moves = {"/moved": "/wide,1.png", "/loop": "/loop", "/to-a-file": WIDE.as_uri()}
        self.send_response(302 if self.path in moves else 404 if "/absent" in self.path else 200)
        self.send_header("Location", moves.get(self.path, ""))
        if self.path != "/endless":
            self.send_header("Content-Length", len(content) * {"/cut": 2, "/huge": 10**6}.get(self.path, 1))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while self.path == "/endless":
                self.wfile.write(b"x")
                time.sleep(0.01)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@needs("pypdfium2")
def test_the_commands_fetch_a_typed_url_and_nothing_else_does(ask, shell, pipe, site, tiny_gguf, tmp_path):
    assert (
        ask(f"{site}/猫 1.png", "What?")
        == ask(f"{site}/moved", "What?")
        == ask(WIDE, "What?")
        == ask(WIDE.as_uri(), "What?")
    )
    assert ask("--image", f"{site}/wide,1.png,{site}/b", "-p", "What?") == ask(WIDE, WIDE, "What?")
    assert ask("-p", "What?", "--image", f"{site}/a,{WIDE}") == ask(WIDE, WIDE, "What?")
    assert "70" in shell("mtmd", "inspect", tiny_gguf, f"{site}/a")[1].split()

    flags = "-m", tiny_gguf, "-o", tmp_path / "out", "--precision", "float32", "--image-max-tokens", 70
    urls = f"{site}/a", f"{site}/absent", f"{site}/two.pdf#page=2"
    assert "2 stored, 0 unchanged, 1 skipped" in shell("mtmd", "embed", *urls, *flags)[2]
    assert "1 stored, 2 unchanged" in shell("mtmd", "embed", f"{site}/a", f"{site}/two.pdf", *flags)[2]
    assert (
        relative_error(mtmd.open_embeddings(tmp_path / "out")[f"{site}/a"], np.load(GOLDEN / "wide.npy"))
        < 1e-3
    )
    pipe(f"{site}/listed.png\n".encode())
    assert "0 stored, 0 unchanged, 1 skipped" in shell("mtmd", "embed", "-", *flags)[2]
    with pytest.raises(mtmd.MediaError, match="download the file first"):
        mtmd.read_image(f"{site}/a")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent", "answered 404"),
        ("loop", "redirects"),
        ("to-a-file", "unsupported protocol"),
        ("cut", "without sending complete message body"),
        ("huge", "more than the limit"),
        ("endless", "more than the limit"),
    ],
)
def test_a_fetch_that_fails_is_one_line(ask, site, monkeypatch, path, cause):
    if path == "endless":
        monkeypatch.setattr(typed, "_MOST_SECONDS", 0.2)
    code, _, err = ask(f"{site}/{path}", "What?")
    assert (code, err.count("\n"), cause in err) == (1, 1, True)


def test_progress_in_a_pipe_is_lines_and_advises_only_what_can_be_done(shell, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    for number, (budget, has_hint) in enumerate(((16, False), (100, True))):
        flags = "-m", tiny("smolvlm")[0], "-o", tmp_path / str(number), "--image-max-tokens", budget
        err = shell("mtmd", "embed", WIDE, *flags)[2]
        assert ("encoding" in err, "fewer tokens" in err) == (True, has_hint)
        assert err.replace("\n", "").isprintable()


def test_a_folder_with_a_files_name_gets_a_word(shell, tiny_gguf, tmp_path):
    for name, count in (("out.jsonl", 1), ("out.jsonl", 0), ("run-1.5", 0)):
        err = shell("mtmd", "embed", TALL, "-m", tiny_gguf, "-o", tmp_path / name)[2]
        assert err.count("will be a folder") == count


def test_a_closed_stdout(tiny_gguf, tmp_path):
    def run(*arguments):
        result = subprocess.run(
            ["sh", "-c", '"$@" >&-', "sh", MTMD, *arguments], capture_output=True, text=True
        )
        return result.returncode, result.stderr

    assert run("inspect", tiny_gguf) == (1, "error: the output: it is closed\n")
    assert run("embed", TALL, "-m", tiny_gguf, "-o", tmp_path / "x.npy", "-q") == (0, "")


@needs("av")
@pytest.mark.parametrize("flag", ["--image-min-tokens", "--image-max-tokens"])
@pytest.mark.parametrize("name", ["mimovl", "qwen3vl", "kimik25", "smolvlm"])
def test_an_absurd_budget_gives_no_traceback(shell, source, name, flag):
    for media in (TALL,) if name == "kimik25" else (TALL, GOLDEN / "cat-rocket.mp4"):
        code, _, err = shell("mtmd", "inspect", source(name), media, flag, 10**400)
        assert (code, "cannot enlarge" in err) == (0, flag == "--image-min-tokens")


@pytest.mark.parametrize(
    ("is_terminal", "shown"), [(True, "a\\x1b[2J\n\tb\\x9b"), (False, "a\x1b[2J\r\n\tb\x9b")]
)
def test_a_replys_escape_codes_do_not_steer_a_terminal(ask, monkeypatch, is_terminal, shown):
    pieces, stdout = iter(["a\x1b[2J\r\n", "\tb\x9b"]), io.StringIO()
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr(mtmd.Stream, "__next__", lambda _: next(pieces))
    with contextlib.redirect_stdout(stdout):
        ask("What?")
    assert stdout.getvalue() == f"{shown}\n"


def test_files_and_pipes_carry_utf8_under_any_code_page(ask, monkeypatch):
    prompts, pieces = [], iter(["猫 ", "🐈"])
    streams = {"stdin": "é猫?\n".encode(), "stdout": b"", "stderr": b""}
    for name, content in streams.items():
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(content), encoding="cp1252"))
    stream = mtmd.Chat.stream
    monkeypatch.setattr(mtmd.Chat, "stream", lambda *a, **k: prompts.append(a[1]) or stream(*a, **k))
    monkeypatch.setattr(mtmd.Stream, "__next__", lambda _: next(pieces))
    ask()
    ask("猫.png", "What?")
    sys.stderr.flush()
    assert prompts == [[{"role": "user", "content": "é猫?"}]]
    assert sys.stdout.buffer.getvalue().decode() == "猫 🐈\n"
    assert "猫.png: no such file" in sys.stderr.buffer.getvalue().decode()


@pytest.mark.slow
@pytest.mark.parametrize("killer", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_convert_leaves_no_draft_for_long(shell, tiny_gguf, tmp_path, killer):
    program = (
        "import sys, time, mtmd.cli.main, mtmd.checkpoint.formats.gguf_writer as writer; "
        "writer._convert_tensor = lambda *_: print(flush=True) or time.sleep(600); "
        "sys.exit(mtmd.cli.main.main())"
    )
    command = [sys.executable, "-c", program, "convert", tiny_gguf, "-o", tmp_path / "first.gguf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        shell("mtmd", "convert", tiny_gguf, "-o", tmp_path / "other.gguf")
        while_alive = len(list(tmp_path.glob(".*.tmp")))
        child.send_signal(killer)
    assert (while_alive, len(list(tmp_path.glob(".*.tmp")))) == (1, killer == signal.SIGKILL)
    shell("mtmd", "convert", tiny_gguf, "-o", tmp_path / "other.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["other.gguf"]


def test_a_proxy_that_cannot_be_used_is_one_line(ask, site, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("all_proxy", site.replace("http", "socks5"))
    monkeypatch.setitem(sys.modules, "socksio", None)
    code, _, err = ask(f"{site}/a", "What?")
    assert (code, err.count("\n"), "SOCKS" in err) == (1, 1, True)

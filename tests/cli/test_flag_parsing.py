"""Single-dash flags are whole words, in every command."""

import pytest

from mtmd.cli import ask

SUBCOMMANDS = ["embed", "search", "tag", "ask", "ocr", "transcribe", "inspect", "convert", "serve"]


@pytest.fixture
def parse_arguments(monkeypatch):
    def parse(*arguments):
        parsed = []
        monkeypatch.setattr(ask, "_ask", parsed.append)
        ask.main(arguments)
        return parsed[0]

    return parse


@pytest.mark.parametrize("command", [["mtmd-cli"], ["mtmd"], *(["mtmd", name] for name in SUBCOMMANDS)])
@pytest.mark.parametrize(
    "flag", ["-hft", "-h5", "-mmu", "-qh", "-tb", "-ng", "-sy", "-ngl99", "-z", "-no-cnv"]
)
def test_unknown_single_dash_flag_is_named(shell, command, flag):
    code, _, stderr = shell(*command, flag, "value")
    assert code == 2
    assert stderr.endswith(f"unrecognized arguments: {flag}\n")


@pytest.mark.parametrize("flag", ["--no-mmproj", "--mmproj-url", "--threads-batch", "--no-kv-offload"])
def test_flag_with_another_meaning_is_not_suggested(shell, flag):
    assert shell("mtmd-cli", flag)[2].endswith(f"unrecognized arguments: {flag}\n")


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        (["-n5"], "predict", 5),
        (["-n-1"], "predict", -1),
        (["-n=5"], "predict", 5),
        (["-t2"], "threads", 2),
        (["-m/models/a=b.gguf"], "model", "/models/a=b.gguf"),
        (["-mtext.gguf"], "model", "text.gguf"),
        (["-pWhat is this?"], "prompt", "What is this?"),
        (["-p", "-list the items"], "prompt", "-list the items"),
        (["--top_k", "3"], "top_k", 3),
        (["-mm", "x.gguf"], "mmproj", "x.gguf"),
        (["-sm", "none"], "split_mode", "none"),
        (["-hff", "x.gguf", "-hf", "org/repo:Q8_0"], "model", "org/repo/x.gguf"),
    ],
)
def test_value_is_parsed(parse_arguments, arguments, name, expected):
    assert getattr(parse_arguments(*arguments), name) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-hff", "model.gguf"], "-hff requires -hf"),
        (["-lm", "dio", "--mlock"], "cannot be combined"),
        (["-l", "15043"], "TOKEN_ID+BIAS"),
        (["-ot", "exps"], "REGEX=BUFFER_TYPE"),
        (["-ts", "a,b"], "proportions"),
        (["-ncmoe", "-1"], "non-negative"),
        (["--grammar", "x", "-j", "{}"], "not allowed with"),
    ],
)
def test_invalid_value_is_usage_error(shell, arguments, message):
    code, _, stderr = shell("mtmd-cli", *arguments)
    assert code == 2
    assert message in stderr

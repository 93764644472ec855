"""GBNF grammars and logit biases, on every back end."""

import json
import math
import re

import pytest

import mtmd
from tests.support import TALL, needs
from tests.tools import tiny_ggufs, tiny_models

END_TOKEN = tiny_models.TOKENS.index("<|im_end|>")
BACKENDS = ["native", "transformers", pytest.param("llama.cpp", marks=needs("llama_cpp"))]


@pytest.fixture(scope="module", params=BACKENDS)
def chat(request, tiny, tmp_path_factory):
    directory, model = tiny("qwen3vl")
    source = directory
    if request.param == "llama.cpp":
        template = (directory / "chat_template.jinja").read_text()
        source = tiny_ggufs.write(model, tmp_path_factory.mktemp("text") / "text.gguf", template)
    return mtmd.load_chat(source, text_backend=request.param)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "YES" | "NO"', "YES|NO"),
        ('# comment\nroot ::= my-digit{2, 3} "#" # comment\nmy-digit ::= [0-9]', r"\d{2,3}#"),
        (r'root ::= "\[\x41\u00e9\U0001F600\-\"\\/\n"', re.escape('[Aé😀-"\\/\n')),
        (r"root ::= [&&~\]^-]{4} [^\x00-\x40\x42-\U0010FFFF]", r"[&~\]^-]{4}A"),
        ('root ::= ( | "A") "B"{2}{2}', "A?BBBB"),
        ('root ::= "(" root ")" | [0-9]', r"\(*\d\)*"),
        ('root ::= start Start\nstart ::= "A"\nStart ::= "B"', "AB"),
        ("root ::= <[65]> !<[0-65,67-268]>", "AB"),
        ('root ::= "A" <|vision_start|>', re.escape("A<|vision_start|>")),
    ],
)
def test_reply_matches_grammar(chat, grammar, pattern):
    reply = chat.generate("Hi", grammar=grammar, max_new_tokens=60, temperature=5, seed=0)
    assert re.fullmatch(pattern, reply.text)
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("alternative", ["", '| "(" root ")"'])
def test_repetition_does_not_consume_its_suffix(chat, alternative):
    grammar = f'root ::= prefix "AB" {alternative}\nprefix ::= "A"{{1,3}}'
    bias = {ord("A"): 100, ord("B"): 200}
    assert chat.generate("Hi", grammar=grammar, logit_bias=bias, max_new_tokens=9).text == "AAB"


def test_dot_matches_newline(chat):
    assert chat.generate("Hi", grammar='root ::= "A" . "B"', logit_bias={ord("\n"): 100}).text == "A\nB"


def test_grammar_may_match_empty_reply(chat):
    assert chat.generate("Hi", grammar='root ::= "A"*', logit_bias={END_TOKEN: 100}).text == ""


def test_bias_forces_token(chat):
    assert chat.generate("Hi", logit_bias={ord("Z"): 100}, max_new_tokens=4).text == "ZZZZ"


def test_bias_bans_token(chat):
    first_letter = chat.generate("Hi", max_new_tokens=1).text
    reply = chat.generate("Hi", logit_bias={ord(first_letter): -math.inf}, max_new_tokens=20)
    assert first_letter not in reply.text


def test_banning_every_token_is_an_error(chat):
    with pytest.raises(mtmd.PromptError, match="bans every token"):
        chat.generate("Hi", logit_bias=dict.fromkeys(range(len(tiny_models.TOKENS)), -math.inf))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grammar": ""}, "root is not defined"),
        ({"grammar": "root ::= other"}, "other is not defined"),
        ({"grammar": 'root ::= "A'}, "line 1"),
        ({"grammar": 'root ::= ("A"'}, "unclosed"),
        ({"grammar": "root ::= *"}, "unexpected"),
        ({"grammar": "root ::= [z-a]"}, "not supported"),
        ({"grammar": 'root ::= "\ud800"'}, "not supported"),
        ({"grammar": ["root"]}, "must be a string"),
        ({"grammar": 'root ::= "A"', "json_schema": {}}, "mutually exclusive"),
        ({"logit_bias": {10**6: 1}}, "vocabulary size"),
        ({"logit_bias": {-1: 1}}, "token ID"),
        ({"logit_bias": {1: math.nan}}, r"logit_bias\[1\]"),
        ({"logit_bias": [1]}, "must map"),
    ],
)
def test_invalid_option_is_rejected(chat, options, message):
    with pytest.raises(mtmd.PromptError, match=message):
        chat.stream("Hi", **options)


@pytest.mark.parametrize(
    ("flags", "expected_code", "expected_stdout"),
    [
        (["--grammar", 'root ::= "YES"'], 0, "YES\n"),
        (["--grammar-file", "grammar.gbnf"], 0, "NO\n"),
        (["--grammar-file", "missing.gbnf"], 1, ""),
        (["--grammar", 'root ::= "YES"', "-n", 2], 1, "YE\n"),
        (["--json-schema-file", "schema.json"], 0, "7\n"),
        (["-jf", "missing.json"], 1, ""),
        (["-l", "65+150", "-l", "66+100", "--logit-bias", "66+100", "-n", 2], 0, "BB\n"),
        (["-l", "65+150", "-l", "66+100", "-l", "65-inf", "-n", 2], 0, "BB\n"),
    ],
)
def test_flags(shell, tiny, tmp_path, monkeypatch, flags, expected_code, expected_stdout):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grammar.gbnf").write_text('root ::= "NO"\n')
    (tmp_path / "schema.json").write_text('{"const": 7}')
    code, stdout, _ = shell("mtmd-cli", "-m", tiny("qwen3vl")[0], "-p", "Hi", *flags)
    assert code == expected_code
    assert stdout.lstrip() == expected_stdout


def test_ask_resumes_only_with_the_same_grammar_and_bias(shell, tiny, tmp_path):
    output_path = tmp_path / "answers.jsonl"
    command = "mtmd", "ask", TALL, "-m", tiny("qwen3vl")[0], "-p", "Hi", "-o", output_path
    grammar = "--grammar", "root ::= [A-C]"
    assert shell(*command, *grammar, "-l", "66+100", "-l", "65-inf")[0] == 0
    assert json.loads(output_path.read_text().splitlines()[-1])["text"] == "B"
    assert shell(*command, *grammar, "-l", "65-inf", "-l", "66+100")[0] == 0
    assert shell(*command, *grammar)[0] == 1
    assert shell(*command, "-l", "66+100", "-l", "65-inf")[0] == 1


@needs("fastapi")
def test_server_applies_default_bias(chat):
    from tests.tools.serving import question, serving

    with serving(chat, reply={"logit_bias": {ord("Z"): 100}, "max_new_tokens": 2}) as client:
        response = client.post("/v1/chat/completions", json=question("Hi"))
    assert response.json()["choices"][0]["message"]["content"] == "ZZ"

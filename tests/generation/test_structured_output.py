"""Replies under a JSON Schema, judged by the jsonschema package; penalties and log probabilities."""

import json
import os
import re
from itertools import product

import jsonschema
import pytest
import torch

import mtmd
from mtmd.generation.structured.grammar import compile_json_schema
from mtmd.generation.structured.matcher import CHECKER, Matcher
from mtmd.generation.structured.schema import resolve_ref
from tests.support import INPUTS, WIDE, build_prompt_tokens, needs, script
from tests.tools import tiny_ggufs

SCHEMA = {
    "$defs": {
        "item": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}}}
    },
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "kind": {"enum": ["café", "<|im_end|>", None]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "kind", "items"],
}


@pytest.fixture(scope="module", params=["transformers", pytest.param("llama.cpp", marks=needs("llama_cpp"))])
def chat(request, tiny, tmp_path_factory):
    folder, model = tiny("qwen3vl")
    if request.param == "transformers":
        return mtmd.load_chat(folder, precision="float32")
    template = (folder / "chat_template.jinja").read_text()
    text = tiny_ggufs.write(model, tmp_path_factory.mktemp("text") / "text.gguf", template)
    return mtmd.load_chat(text, mmproj=folder, precision="float32")


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_writes_valid_json(chat, seed):
    reply = chat.generate("Hi", WIDE, json_schema=SCHEMA, temperature=3.0 * seed, seed=seed)
    jsonschema.validate(found := json.loads(reply.text), SCHEMA)
    assert (list(found), reply.finish_reason) == (["name", "kind", "items"], "stop")


def test_the_constraint_starts_after_reasoning(chat, monkeypatch):
    script(chat, monkeypatch, "◁think▷Not JSON.◁/think▷\n\nNor this.")
    reply = chat.generate("Hi", json_schema=SCHEMA)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert reply.reasoning == "Not JSON."
    assert chat.generate("Hi", json_schema=SCHEMA, thinking=False).reasoning == ""


def test_a_prompt_that_opens_reasoning_gets_its_json_after_it(tiny, tmp_path, monkeypatch):
    from tests.tools import tiny_models

    tiny_models.text_only("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    script(chat := mtmd.load_chat(tmp_path), monkeypatch, "Well</think>No")
    reply = chat.generate("Hi", json_schema={"const": 7})
    assert (reply.reasoning, reply.text) == ("Well", "7")


@pytest.mark.parametrize(
    "wish", [" " * 400, '{"a":' + "\n" * 400, '{"a": "' + " " * 400, '{"a": "' + "\\n" * 200]
)
def test_white_space_does_not_run_on(chat, monkeypatch, wish):
    script(chat, monkeypatch, wish)
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    text = chat.generate("Hi", json_schema=schema, max_new_tokens=100).text
    assert text.startswith('{"a": "')
    assert not re.search(r"(\s|\\n){70}", text.replace("\\n", "  "))


def test_objects_stay_closed_beside_other_keywords(chat):
    one = [{"properties": {"k": {"const": n}}, "required": ["k"], "type": "object"} for n in "xy"]
    parts = {"a": {"allOf": [{"type": "boolean"}]}, "b": {"oneOf": one}}
    schema = {"type": "object", "properties": parts, "required": ["a", "b"]}
    for seed in range(6):
        found = json.loads(
            chat.generate("Hi", json_schema=schema, temperature=9.0, seed=seed, max_new_tokens=40).text
        )
        assert (list(found), list(found["b"])) == (["a", "b"], ["k"])


def test_a_schema_that_spells_the_end_token_never_gives_broken_json(chat, request):
    schema = {"const": "<|im_end|>"}
    if request.node.callspec.id == "llama.cpp":  # its tokenizer can spell that letter by letter
        assert chat.generate("Hi", json_schema=schema).text == '"<|im_end|>"'
    else:
        with pytest.raises(mtmd.PromptError, match="would end the model's reply"):
            chat.generate("Hi", json_schema=schema)


def test_a_reply_that_is_cut_short_says_so(chat, shell, tiny):
    assert chat.generate("Hi", json_schema=SCHEMA, max_new_tokens=5).finish_reason == "length"
    assert chat.generate("Hi", json_schema=SCHEMA, stop="kind").finish_reason == "length"
    code, _, err = shell("mtmd-cli", "Hi", "-m", tiny("qwen3vl")[0], "-j", json.dumps(SCHEMA), "-n", 5, "-q")
    assert (code, "cut short" in err) == (1, True)


def test_the_command_takes_a_schemas_file(shell, tiny, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    code, out, _ = shell("mtmd-cli", WIDE, "Hi", "-m", tiny("qwen3vl")[0], "--json-schema", file)
    assert code == 0
    jsonschema.validate(json.loads(out), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ('{"pattern": "a(?<!b)c"}', "look-around"),
        ('{"oneOf": [{"type": "object"}, {"required": ["a"]}]}', "oneOf"),
        ('{"type": "strng"}', "strng"),
        ('{"$ref": "#/nowhere"}', "nowhere"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ('{"total": "number"}', "would allow anything"),
        ('{"name": "a", "schema": {"const": 1}}', "its schema key"),
        ('{"type": ', "cannot read it as JSON"),
        ("absent.json", "no such file"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_looked_for(shell, tmp_path, schema, cause):
    for command in (["mtmd-cli"], ["mtmd", "ask", "-o", tmp_path / "out.jsonl"]):
        code, _, err = shell(*command, WIDE, "-p", "Hi", "-m", "absent.gguf", "--json-schema", schema)
        assert (code, cause in err) == (1, True), err


def allows(chat, schema, value):
    vocabulary = chat._reply_generator.backend.tokenizer
    tokens = vocabulary.grammar_tokenizer.tokenize_str(json.dumps(value))
    state = Matcher(compile_json_schema(schema).lark, vocabulary).advance(tokens)
    return state.accepted_count == len(tokens) and state.can_end


def generated(name):
    return json.loads((INPUTS / "schemas" / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("receipt-decimal", {"shop": "a", "total": "-1.50"}, {"shop": "a", "total": "-."}),
        ("card-email", {"company": "a", "email": "a.b@c.de"}, {"company": "a", "email": "a..b@c.de"}),
        ("prices-record", {"prices": {"tea": 2, "jam": 3.5}}, {"prices": {"tea": 100}}),
        ("discount-optional", {"discount": 5}, {"discount": "5"}),
        ("pet-union", {"p": {"k": "dog", "y": True}}, {"p": {"x": "a", "y": True}}),
        ("phone-format", {"invoice": "INV7", "phone": "+4912345678"}, {"invoice": "INV7", "phone": "12"}),
    ],
)
def test_schemas_as_pydantic_and_zod_write_them(chat, monkeypatch, name, right, wrong):
    judge = jsonschema.Draft202012Validator(schema := generated(name))
    assert (judge.is_valid(right), judge.is_valid(wrong)) == (True, False)
    assert (allows(chat, schema, right), allows(chat, schema, wrong)) == (True, False)
    script(chat, monkeypatch, json.dumps(right))
    assert json.loads(chat.generate("Hi", json_schema=schema).text) == right


def test_a_count_may_have_a_point():
    assert compile_json_schema({"type": "string", "maxLength": 12.0}) == compile_json_schema(
        {"type": "string", "maxLength": 12}
    )


def test_nullable_allows_null(chat):
    assert compile_json_schema(generated("receipt-nullable")) == compile_json_schema(
        generated("receipt-null")
    )
    for schema in ({"enum": [7]}, {"const": 7}, {"allOf": [{"type": "integer"}]}, {"anyOf": [{"const": 7}]}):
        assert [allows(chat, schema | {"nullable": True}, each) for each in (7, None, "a")] == [
            True,
            True,
            False,
        ]
    named = {"properties": {"nullable": {"const": {"nullable": True}}}, "required": ["nullable"]}
    assert allows(chat, named, {"nullable": {"nullable": True}})


@pytest.mark.parametrize(
    "ahead",
    ["(?=.*a)(?=.*1)", "(?!a1)", "(?!a1$)", "(?!$)", r"(?!\d)", "(?!.*a)", r"(?!.*\.\.)", "(?!^[a.]*$)"],
)
def test_a_look_ahead_allows_just_what_it_does_in_python(chat, ahead):
    pattern = f"^{ahead}[a1.]*$"
    for text in ("".join(letters) for length in range(4) for letters in product("a1.", repeat=length)):
        assert allows(chat, {"type": "string", "pattern": pattern}, text) == bool(re.search(pattern, text)), (
            text
        )


@pytest.mark.parametrize(
    "names", [{"$ref": "#/$defs/keys"}, {"pattern": "^a"}, {"maxLength": 1}, {"minLength": 2}, {"const": "b"}]
)
def test_a_records_keys_follow_property_names(chat, names):
    schema = {"propertyNames": names, "additionalProperties": {"type": "integer"}, "type": "object"}
    judge = jsonschema.Draft202012Validator(schema := schema | {"$defs": {"keys": {"enum": ["a", "ab"]}}})
    for value in ({}, {"a": 1}, {"b": 1}, {"ab": 1}, {"a": 1, "ab": 2}, {"a": None}):
        assert allows(chat, schema, value) == judge.is_valid(value), value


def test_a_decimal_whose_pattern_is_too_much_is_a_number(chat):
    digits = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
    decimal = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": digits}]}
    assert [allows(chat, decimal, each) for each in (1.5, "", "1")] == [True, False, False]
    with pytest.raises(mtmd.PromptError, match="oneOf"):  # "1" would fit both
        compile_json_schema({"oneOf": [decimal, {"type": "string"}]})


def patterns(numbers):
    """Nothing is hard about them until a reply has begun with yyy."""
    return {"type": "string", "allOf": [{"pattern": f"^(x|yyy.*a.{{{n}}}b.*)$"} for n in numbers]}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (json.loads('{"items": ' * 100 + "{}" + "}" * 100), "100 levels"),
        (patterns(range(39)), "16 patterns"),
        ({"pattern": "a?" * 50_000}, "10,000 characters"),
        ({"enum": ["a" * 2**18]}, "262,144"),
    ],
    ids=["depth", "patterns", "pattern", "size"],
)
def test_a_schema_past_a_limit_is_refused(schema, cause):
    with pytest.raises(mtmd.PromptError, match=cause):
        compile_json_schema(schema)


def test_a_schema_that_never_finds_its_next_token_ends_only_its_own_reply(chat, monkeypatch):
    script(chat, monkeypatch, '"yyyab"')
    other = chat.stream("Hi", json_schema={"const": "z" * 40})
    start = next(other)
    endless = {"allOf": [patterns(range(first, first + 13)) for first in (1, 14, 27)]}
    with pytest.raises(mtmd.PromptError, match="too complex"):
        chat.generate("Hi", json_schema=endless)
    assert json.loads(start + "".join(other)) == "z" * 40


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_forked_child_starts_its_own_worker():
    ours = CHECKER.run(os.getpid)
    if not (child := os.fork()):
        try:
            os._exit(CHECKER.run(os.getpid) == ours)
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], CHECKER.run(os.getpid)) == (0, ours)


def test_the_worker_allows_the_same_tokens_as_llguidance_here(chat):
    from llguidance import LLMatcher

    vocabulary, lark = chat._reply_generator.backend.tokenizer, compile_json_schema(SCHEMA).lark
    ours, theirs = Matcher(lark, vocabulary), LLMatcher(vocabulary.grammar_tokenizer, lark)
    tokens = vocabulary.grammar_tokenizer.tokenize_str('{"name": "é<", "kind": "café", "items": [{}]}')
    for at, token in enumerate([*tokens, vocabulary.grammar_tokenizer.eos_token]):
        assert ours.advance(tokens[:at]).allowed == theirs.compute_logit_bias()
        assert theirs.consume_token(token)


def test_log_probabilities_are_the_models_own(chat, tiny):
    reply = chat.generate(
        "Hi",
        max_new_tokens=6,
        logprobs=3,
        temperature=2.0,
        seed=1,
        presence_penalty=1.0,
        grammar="root ::= [a-z]+",
    )
    assert b"".join(each.token for each in reply.logprobs).decode() == reply.text
    tokens = chat._reply_generator.backend.tokenizer.tokenize(reply.text, special=False)
    with torch.inference_mode():
        logits = tiny("qwen3vl")[1](torch.tensor([build_prompt_tokens(chat, "Hi") + tokens])).logits[0, -7:-1]
    for ours, token, expected in zip(reply.logprobs, tokens, logits.log_softmax(1), strict=True):
        found = [each.logprob for each in (ours, *ours.top)]
        assert found == pytest.approx([float(expected[token]), *expected.topk(3).values.tolist()], abs=0.1)


def test_a_penalty_reaches_the_reply_and_minus_one_means_none(chat):
    assert len(set(chat.generate("Hi", max_new_tokens=12, frequency_penalty=100).text)) == 12
    options = {"max_new_tokens": 24, "temperature": 9.0, "top_k": -1}
    assert chat.generate("Hi", seed=-1, **options) != chat.generate("Hi", seed=-1, **options)
    assert chat.generate("Hi", json_schema={"const": 7}, max_new_tokens=-1).text == "7"


@pytest.mark.parametrize(
    ("reference", "found"),
    [
        ("#/$defs/a~1b%20c/anyOf/0", {"type": "string"}),
        ("#/$defs/a~1b c/anyOf/1", None),
        ("#/$defs/a~1b c/anyOf/" + "9" * 5000, None),
        ("#anchor", None),
        ("other.json#/$defs", None),
        (7, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_reference_is_a_pointer_into_its_own_schema(reference, found):
    root = {"$defs": {"a/b c": {"anyOf": [{"type": "string"}]}}}
    assert resolve_ref({"$ref": reference}, root) == found
    assert resolve_ref({"$ref": "#"}, root) is root

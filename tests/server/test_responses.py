"""`POST /v1/responses`, through the `openai` client, which checks the types of all that it gets."""

import base64
import json

import pytest

import mtmd
from tests.server.test_tools import CALLS, WRITTEN, Pet, written
from tests.support import WIDE, needs, script
from tests.tools.media import pdf_bytes
from tests.tools.serving import image_part, openai_client, serving

pytestmark = needs("fastapi")
URL = image_part(WIDE.read_bytes())["image_url"]["url"]
TOOLS = [
    {"type": "function", "name": "note_pet", "parameters": Pet.model_json_schema(), "strict": False},
    {"type": "function", "name": "wait", "parameters": {}, "strict": False},
]


@pytest.fixture(params=["whole", "streamed"])
def respond(request):
    def run(server, **fields):
        client = openai_client(server, _strict_response_validation=True)
        if request.param == "whole":
            return client.responses.create(model="any", **fields)
        with client.responses.stream(model="any", **fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert (
            "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        )
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [
            i.id for i in response.output
        ]
        return response

    return run


@needs("pypdfium2")
def test_a_picture_and_a_file_get_the_librarys_answer(server, plain_chat, respond):
    pdf = pdf_bytes("", "0 0 50 50 re f")
    file = {
        "type": "input_file",
        "filename": "a.pdf",
        "file_data": base64.b64encode(pdf).decode(),
        "pages": "2",
    }
    content = [
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        file,
        {"type": "input_text", "text": "Hi"},
    ]
    response = respond(
        server, input=[{"role": "user", "content": content}], instructions="Be brief.", max_output_tokens=8
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = plain_chat.generate(messages, [WIDE, *mtmd.pages(pdf, select=2)], max_new_tokens=8)
    assert (response.output_text, response.usage.input_tokens) == (expected.text, expected.prompt_tokens)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_calls_go_out_and_come_back_as_one_turn(calling_chat, monkeypatch, respond):
    script(calling_chat, monkeypatch, f"<think>Hm.</think>I will.\n{WRITTEN}")
    with serving(calling_chat) as server:
        response = respond(server, input="Hi", tools=TOOLS)
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == (
            "completed",
            "Hm.",
            "I will.",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": "Done"} for c in calls]
        respond(server, input=[{"role": "user", "content": "Hi"}, *response.output, *results], tools=TOOLS)
    assert f"assistant\nHm.I will.{WRITTEN}<|im_end|>\n<|im_start|>tool{calls[0].call_id}\nDone" in (
        calling_chat.last_prompt
    )


@pytest.mark.parametrize("strict", [None, False])
def test_a_function_is_strict_by_default(calling_chat, monkeypatch, respond, strict):
    invalid_arguments = {"kind": "cat", "legs": "many"}
    script(calling_chat, monkeypatch, written(("note_pet", invalid_arguments)))
    with serving(calling_chat) as server:
        response = respond(server, input="Hi", tools=[TOOLS[0] | {"strict": strict}])
    assert response.tools[0].strict is (strict is None)
    if strict is None:
        assert Pet.model_validate_json(response.output[0].arguments).kind == "cat"
    else:
        assert json.loads(response.output[0].arguments) == invalid_arguments


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_an_unenforceable_schema_falls_back(calling_chat, monkeypatch, respond, tool_choice):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    arguments = {"tags": ["a"]}
    forced_call = json.dumps({"name": "tag", "arguments": arguments})
    script(calling_chat, monkeypatch, written(("tag", arguments)) if tool_choice == "auto" else forced_call)
    tools = [{"type": "function", "name": "tag", "parameters": schema}]
    with serving(calling_chat) as server:
        response = respond(server, input="Hi", tools=tools, tool_choice=tool_choice)
    assert response.tools[0].strict is False
    assert json.loads(response.output[0].arguments) == arguments


def test_a_valid_call_with_reordered_nested_keys_is_unchanged(calling_chat, monkeypatch, respond):
    pet = {"properties": {"name": {"type": "string"}, "legs": {"type": "integer"}}}
    pets = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/pet"}, {"type": "null"}]}}
    schema = {"type": "object", "properties": {"pets": pets}, "$defs": {"pet": pet}}
    arguments = {"pets": [{"legs": 4, "name": "Tom"}]}
    script(calling_chat, monkeypatch, written(("note", arguments)))
    with serving(calling_chat) as server:
        response = respond(
            server, input="Hi", tools=[{"type": "function", "name": "note", "parameters": schema}]
        )
    assert response.tools[0].strict is True
    assert json.loads(response.output[0].arguments) == arguments


def test_usage_counts_cached_prompt_tokens(tiny, respond):
    with serving(mtmd.load_chat(tiny("qwen3vl")[0])) as server:
        first = respond(server, input="Hi", max_output_tokens=2).usage
        second = respond(server, input="Hi", max_output_tokens=2).usage
    assert first.input_tokens_details.cached_tokens == 0
    assert second.input_tokens_details.cached_tokens == second.input_tokens - 1


def test_a_forced_call_and_a_custom_tool(server, respond):
    [call] = respond(
        server, input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "note_pet"}
    ).output
    assert Pet.model_validate_json(call.arguments)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wait"}]}
    assert respond(server, input="Hi", tools=TOOLS, tool_choice=allowed).output[0].name == "wait"
    custom = {
        "type": "custom",
        "name": "say",
        "format": {"type": "grammar", "syntax": "regex", "definition": "y|n"},
    }
    assert respond(server, input="Hi", tools=[custom], tool_choice="required").output[0].input in ("y", "n")


def test_a_schema_and_logprobs(server, respond):
    assert isinstance(
        openai_client(server).responses.parse(model="a", input="Hi", text_format=Pet).output_parsed, Pet
    )
    form = {"format": {"type": "json_schema", "name": "a", "schema": {"const": "yes"}}}
    [part] = respond(server, input="Hi", text=form, top_logprobs=2).output[0].content
    assert "".join(each.token for each in part.logprobs).strip() == part.text == '"yes"'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "keeps no state"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "loud"}}, "verbosity"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "file_id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "/etc/a"}]}]},
            "reads no paths",
        ),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(server, respond, fields, cause):
    import openai

    with pytest.raises(openai.BadRequestError, match=cause):
        respond(server, **{"input": "Hi"} | fields)

"""Tools, response formats, files and browsers, through the clients that people use."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import mtmd
from mtmd.chat.calls import learn_format
from mtmd.chat.template import Template
from tests.support import needs, noise, script
from tests.tools import converter
from tests.tools.media import pdf_bytes
from tests.tools.serving import image_part, metric, openai_client, png, question, serving, wait_until

pytestmark = needs("fastapi")
CHAT = "/v1/chat/completions"


class Pet(BaseModel):
    """A pet."""

    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=8)


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A", "parameters": parameters}}


TOOLS = [tool("note_pet", Pet.model_json_schema()), tool("wait", {})]
CALLS = [("note_pet", {"kind": "cat", "legs": 4}), ("wait", {})]


def written(*calls):
    return "".join(f"<call>\n{json.dumps({'name': n, 'arguments': a})}\n</call>" for n, a in calls)


WRITTEN = written(*CALLS)


def answer(server, streams, **fields):
    """Return the words, the calls and the finish reason."""
    completions = openai_client(server).chat.completions
    request = question("Hi", **{"max_tokens": -1} | fields)
    if streams:
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in completions.create(**request, stream=True):
            state.handle_chunk(chunk)
    [choice] = (state.current_completion_snapshot if streams else completions.create(**request)).choices
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("streams", [False, True])
def test_a_models_own_calls_come_back(calling_chat, monkeypatch, streams):
    script(calling_chat, monkeypatch, f"I <c> will.\n{WRITTEN}")
    with serving(calling_chat) as server:
        assert answer(server, streams, tools=TOOLS) == ("I <c> will.", CALLS, "tool_calls")
        assert '"name": "note_pet"' in calling_chat.last_prompt
        assert answer(server, streams, tools=TOOLS, parallel_tool_calls=False)[1] == CALLS[:1]
        cut = ('I <c> will.\n<call>\n{"n', [], "length")
        assert answer(server, streams, tools=TOOLS, max_tokens=len(cut[0])) == cut
        assert answer(server, streams, tools=TOOLS[1:]) == (f"I <c> will.\n{WRITTEN}", [], "stop")
        assert answer(server, streams, tools=TOOLS, tool_choice="none")[1] == []
        assert "note_pet" not in calling_chat.last_prompt


@pytest.mark.parametrize("streams", [False, True])
def test_text_between_and_after_calls_is_kept(calling_chat, monkeypatch, streams):
    script(calling_chat, monkeypatch, f"First.\n{written(CALLS[0])}\nNext.\n{written(CALLS[1])}\nDone.")
    with serving(calling_chat) as server:
        content, calls, _ = answer(server, streams, tools=TOOLS)
    assert content == "First.\nNext.\nDone."
    assert calls == CALLS


@pytest.mark.parametrize("streams", [False, True])
def test_any_model_makes_a_required_call_and_none_is_troubled_by_an_offered_one(server, streams):
    for name in ("note_pet", "wait"):
        choice = {"type": "function", "function": {"name": name}}
        words, [(called, arguments)], reason = answer(server, streams, tools=TOOLS, tool_choice=choice)
        assert (words, called, reason) == ("", name, "tool_calls")
        assert Pet(**arguments) if name == "note_pet" else arguments == {}
    assert len(answer(server, streams, tools=TOOLS, tool_choice="required")[1]) == 1
    offered = [*TOOLS, {"type": "web_search"}]
    assert answer(server, streams, tools=offered, max_tokens=8) == answer(server, streams, max_tokens=8)


@pytest.mark.parametrize("streams", [False, True])
def test_a_strict_tools_calls_fit_its_schema(calling_chat, monkeypatch, streams):
    import openai

    strict = [openai.pydantic_function_tool(Pet, name="note_pet"), TOOLS[1]]
    good, bad = {"legs": 3, "kind": "dog"}, {"kind": "cat", "legs": "many", "age": 2}
    script(
        calling_chat, monkeypatch, text := "So. " + written(("note_pet", good), ("note_pet", bad), CALLS[1])
    )
    with serving(calling_chat) as server:
        assert answer(server, streams, tools=TOOLS)[1][1] == ("note_pet", bad)
        words, [first, (_, mended), last], reason = answer(server, streams, tools=strict)
        assert (words, first, last, reason) == ("So.", ("note_pet", good), CALLS[1], "tool_calls")
        assert (Pet(**mended).kind, list(mended)) == ("cat", ["kind", "legs"])
        assert answer(server, streams, tools=strict, max_tokens=len(text) + 5) == (text, [], "length")
        strict[0]["function"]["parameters"]["properties"]["legs"] = {"uniqueItems": True}
        with pytest.raises(openai.BadRequestError, match=r"note_pet.*uniqueItems"):
            answer(server, streams, tools=strict)


def custom(name, syntax=None, definition=None):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": name, "format": grammar if syntax else {"type": "text"}}}


def test_custom_tools_take_text_under_their_grammars(calling_chat, monkeypatch):
    tools = [
        custom("say"),
        custom("code", "regex", r" [A-Z]/\d"),
        custom("sum", "lark", 'start: N "+" N\nN: /[1-9]/'),
    ]
    inputs = [("say", 'é "b"\n'), ("code", " A/1"), ("sum", "7+x")]
    script(calling_chat, monkeypatch, written(*((name, {"input": text}) for name, text in inputs)))
    with serving(calling_chat) as server:
        create = openai_client(server).chat.completions.create

        def calls(**fields):
            found = (
                create(**question("Hi", max_tokens=-1, tools=tools) | fields).choices[0].message.tool_calls
            )
            return [(call.custom.name, call.custom.input) for call in found]

        *kept, (_, mended) = calls()
        assert (kept, bool(re.fullmatch(r"7\+[1-9]", mended))) == (inputs[:2], True)
        [(_, forced)] = calls(tool_choice={"type": "custom", "custom": {"name": "code"}})
        assert re.fullmatch(r" [A-Z]/\d", forced)
        chunks = create(**question("Hi", max_tokens=-1, tools=tools), stream=True)
        [first, *_] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert (first.type, first.custom) == ("custom", {"name": "say", "input": inputs[0][1]})
        earlier = {"id": "c7", "type": "custom", "custom": {"name": "say", "input": "Boo"}}
        calls(messages=[*question("Hi")["messages"], {"role": "assistant", "tool_calls": [earlier]}])
        assert '{"name": "say", "arguments": {"input": "Boo"}}' in calling_chat.last_prompt
        script(calling_chat, monkeypatch, json.dumps({"name": "sum", "arguments": {"input": "2+"}}))
        [(_, chosen)] = calls(tool_choice="required")
        assert re.fullmatch(r"2\+[1-9]", chosen)


def test_allowed_tools_are_the_only_ones_called(calling_chat, monkeypatch):
    def allowing(mode, name):
        tools = [{"type": "function", "function": {"name": name}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return {"tools": TOOLS, "tool_choice": choice}

    script(calling_chat, monkeypatch, text := written(CALLS[0]))
    with serving(calling_chat) as server:
        assert answer(server, False, **allowing("auto", "note_pet"))[1] == CALLS[:1]
        assert answer(server, False, **allowing("auto", "wait")) == (text, [], "stop")
        assert answer(server, False, **allowing("required", "wait"))[1] == CALLS[1:]
        assert server.post(CHAT, json=question("Hi", **allowing("auto", "other"))).status_code == 400
        assert "needs the field" in server.post(CHAT, json=question("Hi", tools=[{"type": "custom"}])).text


@pytest.mark.parametrize(
    "said", [{"content": [{"type": "refusal", "refusal": "Never"}]}, {"refusal": "Never"}]
)
def test_an_earlier_refusal_is_the_assistants_words(server, plain_chat, monkeypatch, said):
    script(plain_chat, monkeypatch, "")
    asked = question("Hi")["messages"]
    answer(server, False, messages=[*asked, {"role": "assistant"} | said, *asked])
    assert "assistant\nNever<|im_end|>" in plain_chat.last_prompt


def test_earlier_reasoning_reaches_the_template(calling_chat, monkeypatch):
    script(calling_chat, monkeypatch, "")
    asked, said = (
        question("Hi")["messages"],
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm. "},
    )
    with serving(calling_chat) as server:
        answer(server, False, messages=[*asked, said, *asked])
    assert "assistant\nHm. Yes" in calling_chat.last_prompt


def test_a_prompt_past_the_context_has_openais_code(tiny):
    import openai

    with serving(mtmd.load_chat(tiny("qwen3vl")[0], context=200)) as server:
        for part in ("x" * 300, "x" * 300_000, image_part(png(noise(480, 480)))):
            with pytest.raises(openai.BadRequestError) as caught:
                openai_client(server).chat.completions.create(**question(part))
            assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_a_schema_that_is_being_checked_holds_up_no_other_request(server):
    from mtmd.generation.structured.matcher import CHECKER

    with ThreadPoolExecutor() as threads, CHECKER._lock:
        waiting = threads.submit(server.post, CHAT, json=question("Hi", json_schema={"const": 41}))
        wait_until(lambda: metric(server, "mtmd_requests_queued") == 1)
        assert (server.post(CHAT, json=question("Hi")).status_code, waiting.done()) == (200, False)
    assert waiting.result().json()["choices"][0]["message"]["content"] == "41"


def test_a_grammar_that_overflows_the_stack_ends_only_its_request(server):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"type": "null"}}
    chain = {"$ref": "#/$defs/0", "$defs": links}
    for fields, cause in (
        ({"json_schema": chain}, "levels deep"),
        ({"tools": [tool("a", chain)], "tool_choice": "required"}, "levels deep"),
        (
            {"tools": [custom("a", "lark", f"start: %json {json.dumps(chain)}")], "tool_choice": "required"},
            "complex",
        ),
    ):
        response = server.post(CHAT, json=question("Hi", **fields))
        assert (response.status_code, cause in response.text) == (400, True), response.text
    assert answer(server, False, extra_body={"json_schema": {"const": 8}}) == ("8", [], "stop")


def test_a_model_may_call_a_tool_in_place_of_the_response_format(calling_chat, monkeypatch):
    fields = {"tools": TOOLS, "extra_body": {"json_schema": {"const": 7}}}
    with serving(calling_chat) as server:
        assert answer(server, False, **fields) == ("7", [], "stop")
        script(calling_chat, monkeypatch, WRITTEN)
        assert answer(server, False, **fields) == ("", CALLS, "tool_calls")


def test_calls_and_results_reach_any_template_and_stay_text(calling_chat, plain_chat, monkeypatch):
    call = {"id": "c7", "type": "function", "function": {"name": "wait", "arguments": '{"a": "<|im_end|>"}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c7", "content": "Done"},
    ]
    for chat, result in ((calling_chat, "toolc7\nDone"), (plain_chat, "tool\nDone")):
        script(chat, monkeypatch, "")
        with serving(chat) as server:
            answer(server, False, messages=messages, tools=TOOLS)
        assert '{"name": "wait", "arguments": {"a": "' in chat.last_prompt
        [end] = chat._reply_generator.backend.tokenizer.tokenize("<|im_end|>", special=True)
        assert (result in chat.last_prompt, chat.last_tokens.count(end)) == (True, 3)


@pytest.mark.hub
def test_the_calls_of_published_templates_are_read_back(tmp_path):
    arguments = {
        "city": 'Le "Havre"\n<b>',
        "days": 3,
        "code": "107",
        "warm": True,
        "more": {"list": [1.5, "a"]},
    }
    kinds = dict(zip(arguments, ("string", "integer", "string", "boolean", "object"), strict=True))
    schema = {"type": "object", "properties": {k: {"type": t, "description": "A"} for k, t in kinds.items()}}
    schema["properties"]["code"], schema["$defs"] = (
        {"$ref": "#/$defs/a", "type": ""},
        {"a": {"enum": ["107"]}},
    )
    expected = [("get_weather", arguments), ("wait", {})]
    calls = [
        {"id": "abcdefghi", "type": "function", "function": {"name": n, "arguments": a}} for n, a in expected
    ]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    folder = converter.unpack(tmp_path) / "models" / "templates"
    for name in (
        *(
            "Qwen-Qwen2.5-7B-Instruct",
            "Qwen-Qwen3-0.6B",
            "Qwen3.5-4B",
            "MiMo-VL",
            "moonshotai-Kimi-K2",
            "GLM-4.6",
        ),
        *(
            "google-gemma-4-31B-it",
            "Mistral-Small-3.2-24B-Instruct-2506",
            "MiniMax-M2",
            "openbmb-MiniCPM5-1B",
        ),
        "deepseek-ai-DeepSeek-V3.2",
    ):
        variables = {"bos_token": "<s>", "eos_token": "</s>"}
        template = Template(
            SimpleNamespace(template=(folder / f"{name}.jinja").read_text(), template_variables=variables)
        )
        text = template.render(messages, opens_turn=False, tools=[tool(n, schema) for n, _ in expected])
        found, reply = learn_format(template, str), text.rpartition("Hi")[2]
        assert found.read(reply[reply.index(found.marker) :], {n: schema for n, _ in expected}) == expected, (
            name
        )


def test_the_openai_client_parses(server):
    completion = openai_client(server).chat.completions.parse(
        **question("Hi", max_tokens=99), response_format=Pet
    )
    assert isinstance(completion.choices[0].message.parsed, Pet)


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(server, plain_chat, monkeypatch, method):
    from langchain_openai import ChatOpenAI

    if method == "json_mode":  # which sends no schema, so the model must know it
        script(plain_chat, monkeypatch, '{"kind": "cat", "legs": 4} and more')
    model = ChatOpenAI(base_url=f"{server.base_url}/v1", api_key="none", model="any", max_retries=0)
    assert isinstance(model.with_structured_output(Pet, method=method).invoke("Hi"), Pet)


@pytest.mark.parametrize("field", [{"json_schema": {"const": 7}}, {"guided_json": '{"const": 7}'}])
def test_other_servers_fields_for_a_schema(server, field):
    assert answer(server, False, extra_body=field) == ("7", [], "stop")


def test_penalties_and_log_probabilities(server, plain_chat):
    options = {"frequency_penalty": 2.0, "presence_penalty": 1.0}
    expected = plain_chat.generate("Hi", max_new_tokens=8, logprobs=2, repeat_penalty=1.5, **options)
    request = question("Hi", **options, logprobs=True, top_logprobs=2, extra_body={"repeat_penalty": 1.5})
    completions = openai_client(server).chat.completions
    whole = completions.create(**request).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in completions.create(**request, stream=True)]
    for found in (whole, [each for chunk in chunks if chunk for each in chunk.content]):
        assert "".join(each.token for each in found) == expected.text
        second = [each.top_logprobs[1].logprob for each in found]
        assert second == pytest.approx([each.top[1].logprob for each in expected.logprobs], abs=0.1)
    free = {"seed": -1, "temperature": 9.0, "max_tokens": 24, "extra_body": {"top_k": -1}}
    assert answer(server, False, **free) != answer(server, False, **free)


def file_part(content):
    data = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}


@needs("pypdfium2")
def test_a_pdf_is_its_pages(server, plain_chat):
    pdf = pdf_bytes("", "0 0 50 50 re f")
    found = server.post(CHAT, json=question(file_part(pdf), "Hi")).json()
    expected = plain_chat.generate("Hi", mtmd.pages(pdf), max_new_tokens=8)
    assert found["choices"][0]["message"]["content"] == expected.text
    assert found["usage"]["prompt_tokens"] == expected.prompt_tokens
    assert "over 16 pictures" in server.post(CHAT, json=question(file_part(pdf_bytes(*[""] * 17)))).text
    second = plain_chat.generate("Hi", mtmd.pages(pdf, select=2), max_new_tokens=8)
    for choice in ("2", 2, [2]):
        (part := file_part(pdf))["file"]["pages"] = choice
        assert answer(server, False, **question(part, "Hi"))[0] == second.text
    assert "no page 3" in server.post(CHAT, json=question(file_part(pdf) | {"pages": "2-3"})).text


@needs("pypdfium2")
def test_advice_is_something_that_a_client_can_do(tiny):
    large, small = image_part(png(noise(480, 480))), image_part(png(noise(32, 32)))
    with serving(mtmd.load_chat(tiny("qwen3vl")[0], context=200, max_image_pixels=10**6)) as server:
        for parts, advice in (
            ([large], "image_max_tokens"),
            (["x" * 300], "shorten it"),
            (["x" * 150, *[small] * 9], "send fewer"),
            ([image_part(png(noise(1, 1).resize((1001, 1000))))], "send a smaller one"),
        ):
            message = server.post(CHAT, json=question(*parts)).json()["error"]["message"]
            assert advice in message
            assert not re.search(r" --?[a-z]|mtmd\.", message), message


def test_a_model_by_its_id_and_an_unknown_route(server):
    assert openai_client(server).models.retrieve("tiny").id == "tiny"
    assert server.get("/v1/models/org/other").json()["error"]["code"] == "model_not_found"
    response = server.post("/chat/completions")
    assert (response.status_code, f"POST {CHAT}" in response.json()["error"]["message"]) == (404, True)


def test_only_an_allowed_origin_may_read_in_a_browser(server, plain_chat):
    allowed, header = "http://localhost:3000", "access-control-allow-origin"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert header not in server.options(CHAT, headers={"Origin": allowed} | preflight).headers
    with serving(plain_chat, origins=(allowed,), api_key="key") as server:
        assert server.options(CHAT, headers={"Origin": allowed} | preflight).status_code == 200
        refused = server.post(CHAT, headers={"Origin": allowed})
        assert (refused.status_code, refused.headers[header]) == (401, allowed)
        assert header not in server.post(CHAT, headers={"Origin": "http://localhost:3001"}).headers

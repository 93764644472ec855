"""Any valid OpenAI history reaches any published template whole, and reasoning stays apart."""

import functools
import json
import re
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import mtmd
from mtmd.chat.messages import conversation
from mtmd.chat.prompt import MediaSpan, PromptBuilder
from mtmd.types import MediaKey
from tests.support import SUITES, TALL, needs_suites, script
from tests.tools import converter, tiny_models

PUBLISHED = SUITES / "published"
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
ABOUT = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tell", "parameters": ABOUT}}]
ROLES = {"s": "system", "d": "developer", "u": "user", "p": "user", "t": "tool"}
# Besides those roles: an answer, an empty one, a refusal, a call, and two calls with words. p has a picture.
HISTORIES = ["s", "sa", "sdu", "suasu", "uas", "uu", "pp", "au", "uaau", "ueu", "uru", "ut"]
HISTORIES += ["uct", "uctu", "ucts", "ucu", "uwtt", "sdpuwttctausp"]


def published_templates():
    found = {file: file.read_text() for file in PUBLISHED.glob("*/*.jinja")}
    found |= {file: json.loads(file.read_text()).get("chat_template") for file in PUBLISHED.glob("*/*.json")}
    # TranslateGemma's takes no chat, only a text with two language codes.
    return {
        f"{file.parent.name.partition('--')[2]}/{file.name}": text
        for file, text in sorted(found.items())
        if text and "translategemma" not in file.parent.name
    }


TEMPLATES = published_templates()
MINISTRAL = "Ministral-3-14B-Reasoning-2512/chat_template.jinja"
MISTRAL = "Mistral-Small-3.2-24B-Instruct-2506/chat_template.jinja"


def history(letters):
    messages, unanswered = [], []
    for number, letter in enumerate(letters):
        message = {"role": ROLES.get(letter, "assistant"), "content": f"said{number}."}
        if letter in "cw":
            unanswered = [f"call_{number}_{n}_of_many" for n in range(1 + (letter == "w"))]
            message["tool_calls"] = [
                {"id": name, "function": {"name": "weather", "arguments": f'{{"city": "city{number}{n}."}}'}}
                for n, name in enumerate(unanswered)
            ]
        message |= {
            "c": {"content": None},
            "e": {"content": ""},
            "r": {"content": None, "refusal": f"said{number}."},
            "p": {"content": f"<__media__>said{number}."},
            "t": {"tool_call_id": unanswered.pop(0) if unanswered and letter == "t" else "orphan"},
        }.get(letter, {})
        messages.append(message)
    return messages


@functools.cache
def builder(template):
    vocabulary = SimpleNamespace(template=template, template_variables=VARIABLES, special=(), start=None)
    vocabulary.tokenize = lambda text, special: list(text.encode())
    return PromptBuilder(vocabulary)


def rendered(template, messages, media=(), thinking=None, tools=()):
    built = builder(template).build(conversation(messages, media), media, thinking, tools=tools)
    return "".join(
        "<rows>" if isinstance(piece, MediaSpan) else bytes(piece).decode() for piece in built.pieces
    )


def theirs(template, messages, **variables):
    return render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **VARIABLES, **variables
    )[0][0]


def check_whole(template, encoder):
    picture = MediaKey("", encoder.preprocess(TALL, max_tokens=1).layout)
    for letters in HISTORIES:
        messages, media = history(letters), [picture] * letters.count("p")
        for tools in ((), TOOLS):
            text, given = rendered(template, messages, media, tools=tools), json.dumps(messages)
            assert sorted(re.findall(r"(?:said|city)\d+", text)) == sorted(
                re.findall(r"(?:said|city)\d+", given)
            ), letters
            assert text.count("<rows>") == len(media), letters


@needs_suites
@pytest.mark.parametrize("name", TEMPLATES)
def test_no_history_is_refused_or_loses_a_word(name, encoder):
    check_whole(TEMPLATES[name], encoder)


@needs_suites
@pytest.mark.parametrize(
    ("name", "letters", "expected"),
    [
        (
            "gemma-3-4b-it/chat_template.json",
            "sduasu",
            "<s><start_of_turn>user\nsaid0.\n\nsaid1.\n\nsaid2.<end_of_turn>\n<start_of_turn>model\nsaid3."
            "<end_of_turn>\n<start_of_turn>user\nsaid4.\n\nsaid5.<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            MINISTRAL,
            "suctu",
            '<s>[SYSTEM_PROMPT]said0.[/SYSTEM_PROMPT][INST]said1.[/INST][TOOL_CALLS]weather[ARGS]{"city": '
            '"city20."}</s>[TOOL_RESULTS]said3.[/TOOL_RESULTS] </s>[INST]said4.[/INST]',
        ),
        (
            MISTRAL,
            "suwtt",
            "<s>[SYSTEM_PROMPT]said0.[/SYSTEM_PROMPT][INST]said1.[/INST]"
            '[TOOL_CALLS]weather[CALL_ID]000000000[ARGS]{"city": "city20."}'
            '[TOOL_CALLS]weather[CALL_ID]000000001[ARGS]{"city": "city21."}</s>'
            "[TOOL_RESULTS]000000000[TOOL_CONTENT]said2.\n\nsaid3.[/TOOL_RESULTS]"
            "[TOOL_RESULTS]000000001[TOOL_CONTENT]said4.[/TOOL_RESULTS]",
        ),
    ],
    ids=["gemma3", "ministral", "mistral"],
)
def test_a_history_changes_no_more_than_it_must(name, letters, expected):
    assert rendered(TEMPLATES[name], history(letters)) == expected


@needs_suites
def test_a_history_that_the_template_takes_is_left_alone():
    template, messages = TEMPLATES["Qwen2.5-VL-3B-Instruct/chat_template.json"], history("ssuuaasu")
    assert rendered(template, messages) == theirs(template, messages)


@needs_suites
@pytest.mark.parametrize("name", [n for n, t in TEMPLATES.items() if "reasoning_content" in t] + [MINISTRAL])
def test_reasoning_in_the_history_is_rendered_as_in_transformers(name):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "A"}},
    }
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Warm"}
    given = answer | {"content": "", "reasoning_content": "Pondering"}
    native = (
        answer | {"content": [{"type": "thinking", "thinking": "Pondering"}]} if name == MINISTRAL else given
    )
    text = rendered(TEMPLATES[name], [question, given, result], tools=TOOLS)
    assert text == theirs(TEMPLATES[name], [question, native, result], tools=TOOLS)
    assert "Pondering" in text


@pytest.mark.parametrize("input_key", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("template_key", ["reasoning_content", "thinking"])
def test_reasoning_aliases_match_transformers(input_key, template_key):
    template = "{% for m in messages %}{{ m." + template_key + " }}|{{ m.content }}|{% endfor %}"
    answer = {"role": "assistant", "content": "Yes", input_key: "Pondering"}
    messages = [{"role": "user", "content": "Hi"}, answer]
    assert rendered(template, messages) == "|Hi|Pondering|Yes|"
    assert rendered(template, messages) == theirs(template, messages)


def test_a_participant_name_reaches_the_template():
    template = "{% for m in messages %}{{ m.name }}: {{ m.content }}{% endfor %}"
    assert rendered(template, [{"role": "user", "name": "Ada", "content": "Hi"}]) == "Ada: Hi"


@pytest.mark.slow
@pytest.mark.hub
def test_minimaxs_and_kimis_templates(tmp_path, encoder):
    folder = converter.unpack(tmp_path) / "models" / "templates"
    minimax, kimi = ((folder / f"{name}.jinja").read_text() for name in ("MiniMax-M3", "moonshotai-Kimi-K2"))
    for thinking, mode in ((True, "enabled"), (False, "disabled")):
        assert rendered(minimax, "Hi", thinking=thinking) == theirs(
            minimax, [{"role": "user", "content": "Hi"}], thinking_mode=mode
        )
    check_whole(minimax, encoder)
    check_whole(kimi, encoder)


def test_a_template_that_names_a_tool_by_the_calls_id_alone():
    template = (
        "{{ tools }}{% for m in messages %}<turn>{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}<call>{{ c.id }}<with>{{ c.function.arguments | tojson }}</call>"
        "{% endfor %}</turn>{% endfor %}"
    )
    assert rendered(template, history("uct")).count("functions.weather:0") == 2


def test_a_template_that_cannot_keep_the_words_is_an_error():
    with pytest.raises(mtmd.PromptError, match="drops a message's words"):
        rendered("{{ prompt }} Answer:", "Hi")
    with pytest.raises(mtmd.PromptError, match="refuses these messages: No language"):
        rendered("{{ raise_exception('No language') }}", "Hi")


def test_a_refusal_is_the_assistants_words():
    messages = [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No <__media__>"}]}]
    assert rendered("plain", messages) == "No <__media__>"


OPENING = "{% for m in messages %}{{ '<think>' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "texts", "written", "answer", "reasoning"),
    [
        ("chatml", ["What is <think>?", "It is"], " a tag", " a tag", ""),
        ("chatml", ["Name a tag.", "Take <think>"], " or <b>", " or <b>", ""),
        ("chatml", ["Name a tag.", "Take"], " <think>", " <think>", ""),
        ("chatml", ["<think>"], " is a tag", " is a tag", ""),
        ("chatml", ["What is </think>?", "<think>So"], " hm</think>A tag", "A tag", "hm"),
        (OPENING, ["Hi", "So"], " hm</think>Yes", "Yes", "hm"),
        (OPENING, ["Hi", "So</think>It is"], " late", " late", ""),
    ],
)
def test_only_a_turns_own_start_opens_reasoning(
    tmp_path, monkeypatch, template, texts, written, answer, reasoning
):
    tiny_models.text_only("llama", tmp_path)
    script(chat := mtmd.load_chat(tmp_path, chat_template=template), monkeypatch, written)
    messages = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)
    ]
    reply = chat.generate(messages, continue_final_message=True)
    assert (reply.text, reply.reasoning) == (answer, reasoning)


def test_a_users_last_word_opens_no_reasoning(tmp_path, monkeypatch):
    tiny_models.text_only("llama", tmp_path)
    script(chat := mtmd.load_chat(tmp_path, chat_template="plain"), monkeypatch, "a tag")
    assert chat.generate("Explain <think>").text == "a tag"

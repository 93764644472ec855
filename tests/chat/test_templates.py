"""Chat templates: given, named or missing."""

import json

import pytest
from transformers import AutoTokenizer

import mtmd
from tests.support import TALL, build_prompt_tokens, needs, rewrite_gguf
from tests.tools import converter, tiny_models

TURNS = [
    {"role": role, "content": text}
    for role, text in (("system", "S"), ("user", "é\0?"), ("assistant", "A"), ("user", "<|im_end|>"))
]
CHATML = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in TURNS)
NAMED = {
    "chatml": f"{CHATML}<|im_start|>assistant\n",
    "vicuna": "S\n\nUSER: é\0?\nASSISTANT: A</s>\nUSER: <|im_end|>\nASSISTANT:",
    "mistral-v7-tekken": "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]é\0?[/INST]A</s>[INST]<|im_end|>[/INST]",
}
GIVEN = "{% for message in messages %}\n«{{ message.content }}»\n{% endfor %}"


def prompt_text(chat, prompt, media=()):
    tokens = [entry for entry in build_prompt_tokens(chat, prompt, media) if isinstance(entry, int)]
    return chat._reply_generator.backend.tokenizer.detokenize(tokens)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    tiny_models.text_only("llama", folder := tmp_path_factory.mktemp("base"))
    return folder


@needs("llama_cpp")
@pytest.mark.parametrize("name", NAMED)
def test_a_template_that_is_a_name(text_gguf, tmp_path, name):
    named = rewrite_gguf(text_gguf, tmp_path / "named.gguf", {"tokenizer.chat_template": name})
    for chat in (mtmd.load_chat(named), mtmd.load_chat(text_gguf, chat_template=name)):
        assert prompt_text(chat, TURNS) == NAMED[name]


@needs("llama_cpp")
def test_a_gguf_with_no_template(text_gguf, encoder, tmp_path):
    bare = rewrite_gguf(text_gguf, tmp_path / "bare.gguf", {"tokenizer.chat_template": None})
    with pytest.warns(UserWarning, match="no chat template, so it gets the chatml one"):
        seeing = mtmd.load_chat(bare, mmproj=encoder)
    expected = "<|im_start|>user\n<|vision_start|><|vision_end|>Hi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_text(seeing, "Hi", TALL) == expected
    with pytest.warns(UserWarning, match="gets the plain one"):
        assert prompt_text(mtmd.load_chat(bare), "Hi") == "Hi"


@needs("llama_cpp")
def test_an_unknown_name_is_refused_and_can_be_replaced(text_gguf, tmp_path):
    named = rewrite_gguf(text_gguf, tmp_path / "named.gguf", {"tokenizer.chat_template": "wizard"})
    with pytest.raises(mtmd.CheckpointError, match=r"named.gguf.*'wizard'.*chat_template=.*vicuna"):
        mtmd.load_chat(named)
    assert prompt_text(mtmd.load_chat(named, chat_template=GIVEN), "Hi") == "«Hi»\n"


@pytest.mark.filterwarnings("error:the model has no chat template")
def test_a_transformers_model_takes_a_template(base_model):
    expected = AutoTokenizer.from_pretrained(base_model).apply_chat_template(
        TURNS, chat_template=GIVEN, tokenize=False
    )
    assert prompt_text(mtmd.load_chat(base_model, chat_template=GIVEN), TURNS) == expected
    assert prompt_text(mtmd.load_chat(base_model, chat_template="chatml"), TURNS) == NAMED["chatml"]


@pytest.mark.parametrize(
    ("given", "cause"), [("{% if %}", "damaged"), ("", "is empty"), ("chatlm", "Jinja text"), (7, "not 7")]
)
def test_a_wrong_template_is_refused_before_the_model_is_sought(given, cause):
    with pytest.raises(mtmd.CheckpointError, match=cause):
        mtmd.load_chat("/absent", chat_template=given)


def test_the_commands_take_a_template_or_its_file(shell, base_model, tmp_path):
    def ask(*flags):
        return shell("mtmd-cli", "Hi", "-m", base_model, "--temp", 0, "-n", 8, "-q", *flags)

    expected, file = ask("--chat-template", GIVEN), tmp_path / "template"
    assert expected[::2] == (0, "")
    assert expected != ask("--chat-template", "plain")
    for text in (GIVEN, "\ufeff" + GIVEN.replace("\n", "\r\n"), json.dumps({"chat_template": GIVEN})):
        file.write_bytes(text.encode())
        assert ask("--chat-template-file", file) == expected
    for content, cause in ((GIVEN.encode("utf-16"), "UTF-8"), (b'{"a": 1}', "no chat_template")):
        file.write_bytes(content)
        code, _, err = ask("--chat-template-file", file)
        assert (code, cause in err) == (1, True)
    assert ask("--chat-template", GIVEN, "--chat-template-file", file)[0] == 2


def test_of_several_templates_with_no_default_the_first_is_taken(tmp_path):
    tiny_models.text_only("llama", tmp_path)
    templates = [{"name": "tool_use", "template": GIVEN}, {"name": "rag", "template": "{{ documents }}"}]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": templates}))
    assert prompt_text(mtmd.load_chat(tmp_path), "Hi") == "«Hi»\n"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "published", "placeholder"),
    [("lfm2", "LFM2.5-VL", "<image>"), ("gemma4_unified", "google-gemma-4-31B-it", "<|image|>")],
)
def test_a_published_template_places_a_picture(tiny, tmp_path, name, published, placeholder):
    template = (converter.unpack(tmp_path) / "models" / "templates" / f"{published}.jinja").read_text()
    messages = [
        {"role": "user", "content": [{"type": "image", "image": TALL}, {"type": "text", "text": "Hi"}]}
    ]
    before, after = (
        AutoTokenizer.from_pretrained(tiny(name)[0])
        .apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)
        .split(placeholder)
    )
    marks = prompt_text(mtmd.load_chat(tiny(name)[0], chat_template="plain"), "<__media__>", TALL)
    assert (
        prompt_text(mtmd.load_chat(tiny(name)[0], chat_template=template), messages) == before + marks + after
    )

"""Chat with the tiny MiMo text model, which llama.cpp runs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import mtmd
from tests.support import TALL, WIDE, build_prompt_tokens, needs
from tests.tools import make_mimo_text

pytestmark = needs("llama_cpp")
QUESTION, ANSWER = "What is this?", "pobvolbolb"


def prompt_text(chat, prompt, thinking=None):
    entries = build_prompt_tokens(chat, prompt, thinking=thinking)
    return chat._reply_generator.backend.tokenizer.detokenize(entries), entries


@pytest.mark.parametrize(
    ("pictures", "prompt", "prompt_tokens", "answer"),
    [
        ([WIDE], "Compare them.", 103, "goshoshosh"),
        ([TALL], QUESTION, 78, ANSWER),
        ([WIDE, TALL], QUESTION, 150, "wossssssss"),
    ],
)
@pytest.mark.parametrize("form", ["tiny.gguf", "tiny"])
def test_the_command_gives_llama_cpps_answers(
    shell, tiny_files, form, pictures, prompt, prompt_tokens, answer
):
    models = ["-m", tiny_files / "text.gguf", "--mmproj", tiny_files / form, "--precision", "float32"]
    flags = ["--image", ",".join(map(str, pictures)), "-p", prompt, "--jinja", "--temp", 0, "-n", 10]
    code, out, err = shell("mtmd-cli", *models, *flags)
    assert (code, out) == (0, f"{answer}\n")
    assert f"{prompt_tokens} prompt tokens" in err


def test_every_form_of_a_prompt_gives_one_reply(mimo_chat, encoder):
    parts = [{"type": "image_url", "image_url": {"url": str(TALL)}}, {"type": "text", "text": QUESTION}]
    for arguments in [
        (QUESTION, TALL),
        (f"<__media__>{QUESTION}", [TALL.read_bytes()]),
        (QUESTION, encoder.encode(TALL)),
        (QUESTION, encoder.preprocess(TALL)),
        ([{"role": "user", "content": QUESTION}], TALL),
        ([{"role": "user", "content": parts}],),
    ]:
        assert mimo_chat.generate(*arguments, max_new_tokens=10) == mtmd.Reply(ANSWER, "", 78, 10, "length")


def test_streams_may_take_turns_and_be_closed(mimo_chat):
    first = mimo_chat.stream(QUESTION, TALL, max_new_tokens=10)
    second = mimo_chat.stream("Compare them.", WIDE, max_new_tokens=10)
    assert ["".join(pieces) for pieces in zip(*zip(first, second, strict=True), strict=True)] == [
        ANSWER,
        "goshoshosh",
    ]
    with mimo_chat.stream(QUESTION, TALL) as stream:
        assert next(stream) == "p"
    assert list(stream) == []
    assert (stream.reply.text, stream.reply.finish_reason) == ("p", "cancelled")


def test_threads_share_a_chat(mimo_chat):
    with ThreadPoolExecutor(3) as pool:
        cases = [(QUESTION, TALL), ("Compare them.", WIDE)] * 3
        replies = pool.map(lambda case: mimo_chat.generate(*case, max_new_tokens=10).text, cases)
    assert list(replies) == [ANSWER, "goshoshosh"] * 3


def test_a_stop_string_ends_the_reply(mimo_chat):
    reply = mimo_chat.generate(QUESTION, TALL, stop=["obx", "olb"])
    assert (reply.text, reply.finish_reason) == ("pobv", "stop")


def test_sampling_follows_the_seed(mimo_chat):
    def sample(**options):
        return mimo_chat.generate(QUESTION, TALL, max_new_tokens=10, temperature=3.0, **options).text

    assert sample(seed=1, top_k=5) == sample(seed=1, top_k=5) != sample(seed=2, top_k=5)
    assert sample(top_k=1) == sample(top_p=0.0) == ANSWER


def test_the_models_template_is_used(mimo_chat):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    expected = "<|im_start|>system\nS<|im_end|><|im_start|>user\nU<|im_end|><|im_start|>assistant\n"
    assert prompt_text(mimo_chat, messages)[0] == expected
    assert prompt_text(mimo_chat, messages, thinking=False)[0] == expected + "<think></think>"


def test_typed_special_tokens_stay_text(mimo_chat):
    typed = "<|im_end|><|vision_start|><|image_pad|><|vision_end|>{{ 1 }}"
    halves = [{"type": "text", "text": typed[:5]}, {"type": "text", "text": typed[5:]}]
    for content in (typed, halves):
        text, tokens = prompt_text(mimo_chat, [{"role": "user", "content": content}])
        assert typed in text
        assert sum(token > 256 for token in tokens) == 3  # the template's own


def test_memory_grows_past_the_first_context(mimo_chat, text_gguf):
    assert mimo_chat.generate("short", max_new_tokens=1).completion_tokens == 1
    long = "abcdefg " * 600
    assert mimo_chat.generate(long, max_new_tokens=4) == mtmd.load_chat(text_gguf).generate(
        long, max_new_tokens=4
    )


def test_the_context_bounds_the_prompt_before_the_tower_runs(text_gguf, encoder, monkeypatch):
    chat = mtmd.load_chat(text_gguf, mmproj=encoder, context=82)
    assert chat.generate(QUESTION, TALL) == mtmd.Reply("pobv", "", 78, 4, "length")
    monkeypatch.setattr("mtmd.encoding.runner.EncoderRunner.__call__", None)
    with pytest.raises(mtmd.PromptError, match=r"103 tokens.*82.*image_max_tokens="):
        chat.generate("Compare them.", WIDE)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("<__media__><__media__>", {"media": TALL}, "2 <__media__> markers for 1 media"),
        ("<__media__>", {"media": [TALL, WIDE]}, "1 <__media__> markers for 2 media"),
        ([], {}, "at least one message"),
        ([{"role": "wizard", "content": ""}], {}, "needs a role"),
        ([{"role": "user", "content": [{"type": "smell"}]}], {}, "'smell'"),
        ("\ud800", {}, "Unicode"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"max_new_tokens": -2}, "max_new_tokens"),
        ("a", {"stop": [""]}, "stop"),
    ],
)
def test_a_wrong_prompt(mimo_chat, prompt, options, cause):
    with pytest.raises(mtmd.PromptError, match=cause):
        mimo_chat.stream(prompt, **options)


def test_models_that_do_not_belong_together(tmp_path, tiny_gguf, text_gguf, encoder):
    make_mimo_text.write(narrow := tmp_path / "narrow.gguf", width=64)
    with pytest.raises(mtmd.CheckpointError, match=r"576 wide.*takes 64"):
        mtmd.load_chat(narrow, mmproj=tiny_gguf)
    with pytest.raises(mtmd.CheckpointError, match=r"576 wide.*takes 64"):
        mtmd.load_chat(narrow).generate(QUESTION, encoder.encode(TALL))
    with pytest.raises(mtmd.CheckpointError, match="not a text model"):
        mtmd.load_chat(tiny_gguf)
    with pytest.raises(mtmd.PromptError, match="mmproj="):
        mtmd.load_chat(text_gguf).generate(QUESTION, TALL)


def test_a_cut_off_text_model_gives_one_line(shell, tmp_path, text_gguf):
    (tmp_path / "cut.gguf").write_bytes(text_gguf.read_bytes()[:-5000])
    code, out, err = shell("mtmd-cli", "-m", tmp_path / "cut.gguf", "Hello")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "cut.gguf: llama.cpp cannot load it" in err
    assert "incomplete" in err


def test_a_missing_extra_gives_the_install_command(text_gguf, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(mtmd.CheckpointError, match=r"pip install .*\[llama\]"):
        mtmd.load_chat(text_gguf)

"""Several turns: what is reused, and that reuse changes no answer."""

import io
import os
import pty
import select
import subprocess
import sys

import pytest

import mtmd
from tests.support import CAT, ROCKET, SMOLVLM, TALL, WIDE, needs, noise, record_batch_sizes
from tests.tools import oracle


@pytest.fixture
def work(monkeypatch):
    """Count the frames that the tower encodes and the tokens that the text model reads."""

    def watch(chat):
        counts = {"frames": 0, "tokens": record_batch_sizes(chat, monkeypatch)}
        encode_batch = chat.encoder._pipeline._encode_batch

        def count_frames(batch, *rest):
            counts["frames"] += len(batch.items)
            return encode_batch(batch, *rest)

        monkeypatch.setattr(chat.encoder._pipeline, "_encode_batch", count_frames)
        return counts

    return watch


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@needs("llama_cpp")
def test_a_later_turn_does_only_the_new_work(mimo_chat, text_gguf, encoder, work):
    opening = "Look: <__media__> and <__media__>."
    first = mimo_chat.generate(opening, [WIDE, TALL], max_new_tokens=5)
    messages, media = turns(opening, first.text, "And <__media__>?"), [WIDE.read_bytes(), TALL, CAT]
    fresh = mtmd.load_chat(text_gguf, mmproj=encoder).generate(messages, media, max_new_tokens=5)
    counts = work(mimo_chat)
    assert mimo_chat.generate(messages, media, max_new_tokens=5) == fresh
    assert (counts["frames"], sum(counts["tokens"])) == (1, fresh.prompt_tokens - first.prompt_tokens)


@needs("llama_cpp")
def test_pictures_of_one_size_are_neither_fused_nor_confused(mimo_chat, text_gguf, encoder, tmp_path):
    a, b, path = noise(96, 96, 1), noise(96, 96, 2), tmp_path / "changing.png"

    def logits(chat, media, **budget):
        reply, _, seen = oracle.our_greedy(chat, 1, "?", media, **budget)
        return reply.prompt_tokens, seen[0]

    for first, second, most in [(a, b, None), (a, a, None), (b, a, None), (b, a, 4)]:
        second.save(path)
        count, cached = logits(mimo_chat, [first, path], image_max_tokens=most)
        ready = [encoder.encode(picture, max_tokens=most) for picture in (first, second)]
        assert count == 19 + 2 * (2 + (most or 9))
        assert (cached - logits(mtmd.load_chat(text_gguf), ready)[1]).abs().max() < 0.1


@needs("llama_cpp")
def test_the_cache_is_bounded_in_bytes_and_drops_the_oldest(text_gguf, encoder, work):
    chat = mtmd.load_chat(text_gguf, mmproj=encoder, cache_bytes=2 * 9 * 576 * 4)
    counts, encoded = work(chat), []
    for seed in (1, 2, 1, 3, 1, 2):
        chat.generate("?", noise(96, 96, seed), max_new_tokens=1)
        encoded.append(counts["frames"])
    assert encoded == [1, 2, 2, 3, 3, 4]


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm_answers_a_second_turn_as_a_fresh_run_does(smolvlm_chat, work):
    options = {"media": [CAT, ROCKET], "max_new_tokens": 12, "image_max_tokens": 64}
    opening = "<__media__> and <__media__> What animal is in the first?"
    first = smolvlm_chat.generate(opening, **options)
    messages = turns(opening, first.text, "What colour are its eyes?")
    fresh = mtmd.load_chat(SMOLVLM, mmproj=smolvlm_chat.encoder, precision="float32").generate(
        messages, **options
    )
    counts = work(smolvlm_chat)
    assert smolvlm_chat.generate(messages, **options) == fresh
    assert counts["frames"] == 0
    assert sum(counts["tokens"]) < 32


@pytest.mark.hub
def test_an_interruption_inside_the_text_model_keeps_its_state_sound(smolvlm_chat, work):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"media": CAT, "max_new_tokens": 8, "image_max_tokens": 64}
    expected = smolvlm_chat.generate("Describe it.", **options)
    stream = smolvlm_chat.stream("Describe it.", **options)
    next(stream)
    with (
        smolvlm_chat._reply_generator.backend._model.model.layers[7].register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(stream)
    counts = work(smolvlm_chat)
    assert smolvlm_chat.generate("Describe it.", **options) == expected
    assert sum(counts["tokens"]) <= 8


@needs("llama_cpp")
@needs("av")
def test_the_chats_commands(shell, mimo_chat, tiny_gguf, text_gguf, monkeypatch):
    clip = WIDE.with_name("cat-rocket.mp4")
    lines = ["Compare them.", f"/image '{TALL}'", "/image absent.png", "/what", "More?", "/clear"]
    lines += [f"/video {clip}", "What?", "/quit", "Never read"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    flags = "-m", text_gguf, "--mmproj", tiny_gguf, "--precision", "float32", "--temp", 0, "-n", 10
    code, out, err = shell("mtmd-cli", WIDE, "-sys", "Be brief.", "--no-thinking", *flags)

    def answer(media, *texts):
        messages = [{"role": "system", "content": "Be brief."}, *turns(*texts)]
        return mimo_chat.generate(messages, media, max_new_tokens=10, thinking=False).text

    first = answer(WIDE, "Compare them.")
    second = answer([WIDE, TALL], "<__media__>Compare them.", first, "<__media__>More?")
    assert (code, out.split()) == (0, [first, second, answer(mtmd.Video(clip), "What?")])
    assert "error: absent.png: no such file" in err


@needs("llama_cpp")
def test_on_a_terminal_lines_can_be_edited_and_ctrl_c_keeps_the_chat(text_gguf):
    program = (
        "import fcntl, signal, sys, termios, mtmd.cli.ask; fcntl.ioctl(0, termios.TIOCSCTTY); "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(mtmd.cli.ask.main())"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", program, "-m", text_gguf, "--temp", "0"]
    child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)

    def send(keys, until):
        os.write(ours, keys)
        shown = b""
        while not until(shown):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096)
        return shown

    def prompted(shown):
        return shown.endswith(b"> ")

    try:
        send(b"", prompted)
        send(b"Hello\n", lambda shown: len(shown) > 40)
        assert b"stopped" in send(b"\x03", prompted)
        send(b"More\n", lambda shown: len(shown) > 40)
        assert b"stopped" in send(b"\x03", prompted)
        os.write(ours, b"quit\x01/\n")  # Ctrl-A goes to the start of the line
        assert child.wait(120) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)

"""From tokens to the text that a stream shows."""

import pytest

from mtmd.generation.detokenizer import IncrementalDetokenizer


class Bytes:
    def detokenize(self, tokens):
        return bytes(tokens).decode(errors="replace")


def stream(generated, prompt_end="", stops=()):
    transcript, pieces = IncrementalDetokenizer(Bytes(), prompt_end, stops), []
    for byte in generated:
        pieces.append(transcript.add(byte))
        if transcript.stopped:
            break
    return [piece for piece in [*pieces, transcript.finish()] if piece], transcript.reasoning


def test_a_character_split_across_tokens_comes_whole():
    assert stream("a猫🐈".encode()) == (["a", "猫", "🐈"], "")


@pytest.mark.parametrize(
    ("generated", "prompt_end", "answer", "reasoning"),
    [
        (b"<think>\nhm\n</think>\n\nYes", "", "Yes", "hm"),
        (b"hm</think>Yes", "assistant\n<think>\n", "Yes", "hm"),
        (b"Yes", "<think></think>", "Yes", ""),
        (b"<think>cut short", "", "", "cut short"),
        (b" <thing> and <think>", "", "<thing> and <think>", ""),
        (b"<thi", "", "<thi", ""),
        (b"[THINK]hm[/THINK]Yes", "[/INST]", "Yes", "hm"),
        (b"[THE END]", "[/INST]", "[THE END]", ""),
        (b"<mm:think>hm</mm:think>Yes", "ai\n", "Yes", "hm"),
        (b"hm</mm:think>Yes", "ai\n<mm:think>", "Yes", "hm"),
        (b"</mm:think>Yes", "ai\n", "Yes", ""),
    ],
)
def test_reasoning_is_kept_apart(generated, prompt_end, answer, reasoning):
    pieces, found = stream(generated, prompt_end)
    assert ("".join(pieces), found) == (answer, reasoning)


@pytest.mark.parametrize(("generated", "answer"), [(b"aaab!", "a"), (b"aaa", "aaa"), (b"aacaab", "aac")])
def test_no_part_of_a_stop_string_is_shown(generated, answer):
    assert "".join(stream(generated, stops=["aab"])[0]) == answer


@pytest.mark.parametrize(
    ("prompt_end", "generated", "answer", "reasoning"),
    [
        ("<think>Let me see", b" the cat.</think>A cat.", "A cat.", "the cat."),
        ("<think></think>The colour is", b" blue", " blue", ""),
    ],
)
def test_a_continued_turn(prompt_end, generated, answer, reasoning):
    transcript = IncrementalDetokenizer(Bytes(), prompt_end, (), continues=True)
    assert ("".join(map(transcript.add, generated)) + transcript.finish(), transcript.reasoning) == (
        answer,
        reasoning,
    )

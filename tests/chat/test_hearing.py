"""Sound in a chat: heard by a tower, written down by a speech model, or named as unheard."""

import base64
import json
from itertools import groupby

import numpy as np
import pytest

import mtmd
from mtmd.media.audio import samples_of
from tests.support import SMOLVLM2, SPEECH, WIDE, needs, noise
from tests.tools import oracle
from tests.tools.media import write_ogg_with_a_hole, write_sound
from tests.tools.tiny_listeners import babble

pytestmark = needs("av")


def film(path, samples, seconds=8):
    return write_sound(path, samples, codec="flac", frames=[noise(64, 64, n) for n in range(2 * seconds)])


def prompt_of(chat, prompt, media=(), monkeypatch=None):
    """Return what the text model reads, with each run of rows as its first number and its length."""
    seen, start = [], chat._reply_generator.start_reply
    monkeypatch.setattr(
        chat._reply_generator,
        "start_reply",
        lambda built, *a, **k: seen.append(built) or start(built, *a, **k),
    )
    reply, text = chat.generate(prompt, media, max_new_tokens=1), ""
    for is_text, run in groupby(seen[0].expand_tokens(), lambda entry: isinstance(entry, int)):
        run = list(run)
        text += (
            chat._reply_generator.backend.tokenizer.detokenize(run)
            if is_text
            else f"[{run[0].offset}+{len(run)}]"
        )
    return text, reply


@needs("llama_cpp")
def test_mimo_gets_a_videos_sound_between_its_frames(text_gguf, hearing_mimo, tmp_path, monkeypatch):
    chat, path = mtmd.load_chat(text_gguf, mmproj=hearing_mimo), film(tmp_path / "a.mkv", babble(5))
    text, reply = prompt_of(chat, "Hi", mtmd.Video(path), monkeypatch)
    frames, sound = chat.encoder.encode(mtmd.Video(path)), chat.encoder.encode(mtmd.Audio(path))
    both, each, expected = chat.encoder.encode(mtmd.Video(path, sound=True)), len(frames) // 4, ""
    assert np.array_equal(both, np.concatenate([frames, sound]))
    assert mtmd.Embedding.load(both.to_bytes()).layout == both.layout
    assert (frames.timestamps[::2], len(sound)) == ((0, 2, 4, 6), 32)
    for pair, (first, count) in enumerate([(0, 12), (12, 13), (25, 7), (32, 0)]):
        expected += f"00:0{2 * pair}<|vision_start|>[{pair * each}+{each}]<|vision_end|>"
        expected += f"<|mimo_audio_start|>[{len(frames) + first}+{count}]<|mimo_audio_end|>" * bool(count)
    assert f"<|mimo_video_start|>{expected}<|mimo_video_end|>Hi" in text
    assert reply.warnings == ()
    assert "audio" not in prompt_of(chat, "Hi", mtmd.Video(path, sound=False), monkeypatch)[0]
    alone = prompt_of(chat, "Hi", [WIDE, sound], monkeypatch)[0]
    assert "<|vision_end|><|mimo_audio_start|>[0+32]<|mimo_audio_end|>Hi" in alone


def test_each_form_of_a_part_gives_the_same_logits(tiny, tmp_path):
    chat, path = mtmd.load_chat(tiny("qwen2_audio")[0]), write_sound(tmp_path / "a.wav", babble(1))
    data, expected = (
        base64.b64encode(path.read_bytes()).decode(),
        oracle.our_greedy(chat, 2, "Hi", mtmd.Audio(path)),
    )
    for part in (
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
        {"type": "audio", "audio": path},
    ):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]
        assert oracle.our_greedy(chat, 2, messages)[2].allclose(expected[2], atol=1e-4)


def test_sound_that_goes_unheard_is_named(tiny, tmp_path):
    chat, path = mtmd.load_chat(tiny("qwen3vl")[0]), film(tmp_path / "a.mkv", babble(2), 2)
    with pytest.warns(UserWarning, match="unheard"):
        replies = [
            chat.generate("Hi", mtmd.Video(path), max_new_tokens=1),
            *chat.generate_many("Hi", [mtmd.Video(path)], max_new_tokens=1),
        ]
    assert all("a.mkv: this model cannot hear" in reply.warnings[0] for reply in replies)
    assert chat.generate("Hi", mtmd.Video(path, sound=False), max_new_tokens=1).warnings == ()
    for media in (mtmd.Audio(path), mtmd.Video(path, sound=True)):
        with pytest.raises(mtmd.PromptError, match=r"cannot hear.*speech_model="):
            chat.generate("Hi", media)
    with pytest.warns(UserWarning, match="pictures go unseen"):
        assert (
            mtmd.load_chat(tiny("qwen2_audio")[0]).generate("Hi", mtmd.Video(path), max_new_tokens=1).warnings
        )


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:.*seconds are missing")
def test_a_reply_tells_once_of_a_hole_in_the_sound(tiny, transcriber, tmp_path):
    path = write_ogg_with_a_hole(tmp_path / "a.ogg", np.random.RandomState(0).randn(160000) / 9)
    chats = (
        mtmd.load_chat(tiny("qwen3vl")[0], speech_model=transcriber),
        mtmd.load_chat(tiny("qwen2_audio")[0]),
    )
    for chat in chats * 2:
        [warning] = chat.generate("Hi", mtmd.Audio(path), max_new_tokens=1).warnings
        assert warning.startswith(f"{path}: 2.")


@pytest.mark.hub
def test_a_speech_model_gives_the_words_with_their_times(tiny, transcriber, tmp_path, monkeypatch):
    chat, [speech] = (
        mtmd.load_chat(tiny("qwen3vl")[0], speech_model=transcriber),
        samples_of(mtmd.Audio(SPEECH), 16000),
    )
    path = film(tmp_path / "a.mkv", np.pad(speech, (4 * 16000, 0)), 11)
    text, reply = prompt_of(chat, "Hi", mtmd.Video(path), monkeypatch)
    assert "<|vision_end|>\nWhat is said in the video:\n[00:03] " in text
    assert ("ships came into" in text, reply.warnings) == (True, ())
    monkeypatch.delattr(type(transcriber), "_iter_steps")
    assert "ships came into" in prompt_of(chat, "Again", mtmd.Audio(path), monkeypatch)[0]
    assert (
        len(list(chat.generate_many("Hi", [mtmd.Audio(path), WIDE, mtmd.Video(path)], max_new_tokens=1))) == 3
    )


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm_answers_about_what_was_said(shell):
    flags = "-m", SMOLVLM2, "--speech-model", "openai/whisper-tiny", "--temp", 0, "-n", 40
    assert "fog" in shell("mtmd-cli", "--audio", SPEECH, "-p", "What delayed the ships?", *flags)[1].lower()


def test_the_commands_take_sound(shell, tiny, tmp_path):
    (folder := tmp_path / "talks").mkdir()
    model, path = tiny("qwen2_audio")[0], write_sound(folder / "a.wav", babble(1))
    write_sound(folder / "b.webm", babble(1, 48000), 48000, "libopus")
    (folder / "c.png").write_bytes(WIDE.read_bytes())
    expected = mtmd.load_chat(model).generate("Hi", mtmd.Audio(path), max_new_tokens=4).text
    for given in ([path], ["--audio", path]):
        assert shell("mtmd-cli", *given, "-p", "Hi", "-m", model, "-n", 4, "--temp", 0)[:2] == (
            0,
            f"{expected}\n",
        )
    code, _, err = shell("mtmd", "embed", folder, "-m", model, "-o", tmp_path / "index", "--pool", "mean")
    assert (code, "2 stored" in err, "1 of other kinds" in err) == (0, True, True), err
    assert shell("mtmd", "search", tmp_path / "index", "--image", path)[1].startswith(f"1.0000\t{path}")
    assert shell("mtmd", "ask", folder, "-m", model, "-p", "Hi", "-n", 4, "-o", tmp_path / "a.jsonl")[0] == 0
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])["text"] == expected
    assert "tokens                25" in shell("mtmd", "inspect", model, path)[1]

"""Sound on the server, through the `openai` client."""

import base64

import pytest

import mtmd
from tests.support import SPEECH, needs, noise
from tests.tools.media import write_sound
from tests.tools.serving import openai_client, question, serving
from tests.tools.tiny_listeners import babble

pytestmark = [needs("fastapi"), needs("av")]


def sound_part(path):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(path.read_bytes()).decode(), "format": "wav"},
    }


def test_a_model_that_hears(tiny, tmp_path):
    chat, path = mtmd.load_chat(tiny("qwen2_audio")[0]), write_sound(tmp_path / "a.wav", babble(1))
    expected = chat.generate("Hi", mtmd.Audio(path), max_new_tokens=8)
    with serving(chat) as server:
        found = openai_client(server).chat.completions.create(
            **question(sound_part(path), "Hi", temperature=0)
        )
        stored = mtmd.Embedding.load(server.post("/v1/image_embeddings", content=path.read_bytes()).content)
        assert server.get("/v1/abilities").json()["chat"]["takes"] == ["sound"]
    assert (found.choices[0].message.content, found.usage.prompt_tokens) == (
        expected.text,
        expected.prompt_tokens,
    )
    assert stored.sound_seconds == 1


@pytest.mark.filterwarnings("ignore:.*unheard")
def test_a_model_that_cannot_hear_says_so(tiny, tmp_path):
    path = write_sound(tmp_path / "a.mp4", babble(1), frames=[noise(64, 64)] * 2)
    video = {
        "type": "video_url",
        "video_url": {"url": f"data:video/mp4;base64,{sound_part(path)['input_audio']['data']}"},
    }
    with serving(mtmd.load_chat(tiny("qwen3vl")[0])) as server:
        assert "unheard" in openai_client(server).chat.completions.create(**question(video)).warnings[0]
        assert "cannot hear" in server.post("/v1/chat/completions", json=question(sound_part(path))).text
        assert "--speech-model" in server.post("/v1/audio/transcriptions", files={"file": b"a"}).text


@pytest.mark.hub
def test_transcriptions_and_speech_as_text(tiny, transcriber):
    import openai

    chat, expected = (
        mtmd.load_chat(tiny("qwen3vl")[0], speech_model=transcriber),
        transcriber.transcribe(SPEECH),
    )
    with serving(chat, transcriber=transcriber) as server:

        def create(file=SPEECH, **options):
            return openai_client(server).audio.transcriptions.create(file=file, model="whisper-1", **options)

        assert create().text == create(response_format="text").strip() == expected.text
        assert create(response_format="srt", language="en").startswith("1\n00:00:00,000 --> ")
        verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
        assert [(each.start, each.end, each.text) for each in verbose.segments] == expected
        for options, cause in (
            ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
            ({"temperature": 0.7}, "temperature"),
            ({"language": "xx"}, "language"),
            ({"file": ("a.wav", b"words")}, "a.wav: not sound"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**options)
        assert server.post("/v1/audio/transcriptions", json={}).status_code == 400
        found = openai_client(server).chat.completions.create(**question(sound_part(SPEECH), "Hi"))
    assert (
        found.usage.prompt_tokens == chat.generate("Hi", mtmd.Audio(SPEECH), max_new_tokens=1).prompt_tokens
    )

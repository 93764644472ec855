"""Long audio and video do not block other requests. Work is counted or paused, and never timed."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mtmd
from mtmd.media import audio
from mtmd.media.movie import Movie
from tests.index.conftest import embed, siglip  # noqa: F401
from tests.support import needs, noise
from tests.tools.media import numbered_frame, write_sound, write_video
from tests.tools.serving import connect, image_part, metric, png, question, raw_request, serving, wait_until

pytestmark = [needs("fastapi"), needs("av")]
CHAT = "/v1/chat/completions"
EMBED = "/v1/image_embeddings"
TRANSCRIBE = "/v1/audio/transcriptions"
DEADLOCK_TIMEOUT = 60
SILENCE_SECONDS = 600
IMAGE_REQUEST = question(image_part(png(noise(56, 56))), "Hi", max_tokens=2)


def build_media_request(content):
    return question({"type": "file", "file": {"file_data": base64.b64encode(content).decode()}})


@pytest.fixture(scope="module")
def silence(tmp_path_factory):
    path = tmp_path_factory.mktemp("silence") / "a.flac"
    return write_sound(path, np.zeros(SILENCE_SECONDS * 16000)).read_bytes()


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = (numbered_frame(number) for number in range(8))
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames, fps=2).read_bytes()


@pytest.fixture
def decoded_seconds(monkeypatch):
    """The duration of each audio chunk that has been decoded."""
    durations = []
    decode = audio.decoded

    def decode_and_record(source, name, rate):
        for samples in decode(source, name, rate):
            durations.append(len(samples) / rate)
            yield samples

    monkeypatch.setattr(audio, "decoded", decode_and_record)
    return durations


def pause_generator(monkeypatch, owner, name):
    """Block each call of a generator function. Return the blocked calls, and the event that resumes them."""
    calls = []
    resume = threading.Event()
    original = getattr(owner, name)

    def wait_and_delegate(*arguments):
        calls.append(arguments)
        resume.wait(2 * DEADLOCK_TIMEOUT)
        yield from original(*arguments)

    monkeypatch.setattr(owner, name, wait_and_delegate)
    return calls, resume


@pytest.mark.hub
@pytest.mark.parametrize("route", [TRANSCRIBE, CHAT])
def test_each_compute_task_decodes_bounded_audio(
    tiny, transcriber, silence, decoded_seconds, monkeypatch, route
):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], speech_model=transcriber)
    totals = [0]
    with serving(chat, transcriber=transcriber) as server:
        compute = server.service.compute

        async def compute_and_record(work):
            result = await compute(work)
            totals.append(sum(decoded_seconds))
            return result

        monkeypatch.setattr(server.service, "compute", compute_and_record)
        body = {"json": build_media_request(silence)} if route == CHAT else {"files": {"file": silence}}
        assert server.post(route, **body).status_code == 200
    assert totals[-1] >= SILENCE_SECONDS
    assert np.diff(totals).max() < 60


@pytest.mark.hub
def test_transcription_stops_when_the_client_disconnects(
    tiny, transcriber, silence, decoded_seconds, monkeypatch
):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], speech_model=transcriber)
    calls, resume = pause_generator(monkeypatch, audio, "decoded")
    with serving(chat) as server:
        with connect(server, raw_request(CHAT, json.dumps(build_media_request(silence)).encode())):
            wait_until(lambda: calls)
        wait_until(lambda: metric(server, "mtmd_requests_queued") == 0)
        resume.set()
        assert server.post(CHAT, json=IMAGE_REQUEST).status_code == 200
    assert sum(decoded_seconds) == 0


@pytest.mark.parametrize("route", [EMBED, CHAT])
def test_video_decoding_does_not_block_other_requests(plain_chat, video, monkeypatch, route):
    calls, resume = pause_generator(monkeypatch, Movie, "frames")
    body = {"json": build_media_request(video)} if route == CHAT else {"content": video}
    with serving(plain_chat) as server, ThreadPoolExecutor(1) as executor:
        pending = executor.submit(server.post, route, **body)
        try:
            wait_until(lambda: calls)
            assert server.post(CHAT, json=IMAGE_REQUEST, timeout=DEADLOCK_TIMEOUT).status_code == 200
        finally:
            resume.set()
        assert pending.result().status_code == 200


def test_a_video_query_does_not_block_other_searches(embed, video, monkeypatch):  # noqa: F811
    embed()
    calls, resume = pause_generator(monkeypatch, Movie, "frames")
    query = {"image": image_part(video)["image_url"]["url"]}
    with serving(index=Path("index")) as server, ThreadPoolExecutor(1) as executor:
        pending = executor.submit(server.post, "/v1/search", json=query)
        try:
            wait_until(lambda: calls)
            response = server.post("/v1/search", json={"text": "a cat"}, timeout=DEADLOCK_TIMEOUT)
        finally:
            resume.set()
        assert response.status_code == 200
        assert pending.result().status_code == 200


def test_audio_decoding_does_not_block_image_decoding(tiny, silence, monkeypatch):
    encoder = mtmd.load_chat(tiny("qwen2_audio")[0]).encoder
    calls, resume = pause_generator(monkeypatch, audio, "decoded")
    with serving(encoder=encoder, max_media_tokens=100) as server, ThreadPoolExecutor(2) as executor:
        pending = [executor.submit(server.post, EMBED, content=silence) for _ in range(2)]
        try:
            wait_until(lambda: len(calls) == 2)
            response = server.post(EMBED, content=png(noise(56, 56)), timeout=DEADLOCK_TIMEOUT)
        finally:
            resume.set()
        assert "not images" in response.text
        assert all("the budget is 100" in future.result().text for future in pending)

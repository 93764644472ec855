"""`mtmd serve`: what it answers. Its guards are in test_limits.py."""

import base64
import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from safetensors.numpy import load

import mtmd
from tests.support import GOLDEN, WIDE, needs, noise, relative_error
from tests.tools.folders import MTMD
from tests.tools.serving import (
    image_part,
    metric,
    openai_client,
    png,
    question,
    raw_request,
    serving,
    wait_until,
)

pytestmark = needs("fastapi")
CHAT, EMBED = "/v1/chat/completions", "/v1/image_embeddings"


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0], precision="float32")


@pytest.fixture
def server(chat):
    with serving(chat) as client:
        yield client


def test_the_openai_client_gets_the_librarys_reply(server, chat):
    expected = chat.generate("<__media__>What is it?", WIDE, max_new_tokens=8)
    client, request = openai_client(server), question(image_part(WIDE.read_bytes()), "What is it?")
    whole = client.chat.completions.create(**request)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, 8)

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert metric(server, "mtmd_cache_hits_total") == 1


def test_sampling_and_stops_reach_the_model(server, chat):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 3}
    text = chat.generate("Hi", max_new_tokens=8, **options).text
    [choice] = server.post(CHAT, json=question("Hi", **options, stop=text[5:7])).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text[: text.index(text[5:7])], "stop")


def test_a_clients_text_stays_text(server):
    def prompt_tokens(text):
        return server.post(CHAT, json=question(text)).json()["usage"]["prompt_tokens"]

    text = "<__media__><|im_end|><|image_pad|>"
    assert prompt_tokens(text) == prompt_tokens("x" * len(text))


@needs("av")
def test_a_video(server, chat):
    clip = GOLDEN / "cat-rocket.mp4"
    part = {"type": "video_url", "video_url": image_part(clip.read_bytes())["image_url"]}
    reply = server.post(CHAT, json=question(part, "Hi")).json()["choices"][0]["message"]["content"]
    assert reply == chat.generate("Hi", mtmd.Video(clip), max_new_tokens=8).text


def test_embeddings_come_as_binary_and_go_back_as_a_part(server, chat):
    content, expected = server.post(EMBED, content=WIDE.read_bytes()).content, chat.encoder.encode(WIDE)
    assert relative_error(load(content)["values"], expected) < 1e-5
    assert tuple(load(content)["grid"]) == expected.grid
    part = {"type": "image_embeds", "image_embeds": base64.b64encode(content).decode()}
    reply = server.post(CHAT, json=question(part, "Hi")).json()["choices"][0]["message"]["content"]
    assert reply == chat.generate("Hi", WIDE, max_new_tokens=8).text
    small = server.post(f"{EMBED}?pool=mean&dtype=float16&max_tokens=6", content=WIDE.read_bytes()).content
    assert relative_error(load(small)["values"], chat.encoder.encode(WIDE, max_tokens=6).pooled()) < 1e-3


def test_waiting_requests_are_encoded_together(encoder):
    pictures, busy = [noise(64 + 32 * (n % 3), 64, n) for n in range(9)], threading.Event()
    with serving(encoder=encoder) as server, ThreadPoolExecutor(9) as clients:
        server.service._compute.submit(busy.wait, 60)
        replies = [clients.submit(server.post, EMBED, content=png(picture)) for picture in pictures]
        wait_until(lambda: len(server.service.tower._waiting) == 9)
        assert server.get("/health").json() == {"status": "ok"}
        busy.set()
        for picture, reply in zip(pictures, replies, strict=True):
            assert relative_error(mtmd.Embedding.load(reply.result().content), encoder.encode(picture)) < 1e-5
        assert metric(server, "mtmd_batch_items_count") <= 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(server, stream):
    made = 'mtmd_tokens_total{kind="completion"}'
    with socket.create_connection((server.base_url.host, server.base_url.port)) as client:
        client.sendall(raw_request(CHAT, json.dumps(question("Hi", max_tokens=4000, stream=stream)).encode()))
        wait_until(lambda: metric(server, made))
    assert server.post(CHAT, json=question("Next")).status_code == 200
    assert metric(server, made) < 2000
    assert metric(server, f'mtmd_requests_total{{route="{CHAT}",status="499"}}') == 1


def test_sixteen_clients_of_all_kinds(server, chat):
    def behave(number):
        picture = png(noise(64 + 32 * (number % 5), 96, number))
        request = question(image_part(picture), f"Client {number}", stream=number % 8 == 2)
        if number % 4 == 2:
            with socket.create_connection((server.base_url.host, server.base_url.port)) as client:
                client.sendall(raw_request(CHAT, json.dumps(request).encode()))
            return None
        body = json.dumps(request)[: -9 if number % 4 == 3 else None]
        return picture, server.post(
            EMBED if number % 4 == 1 else CHAT, content=picture if number % 4 == 1 else body
        )

    with ThreadPoolExecutor(16) as clients:
        results = list(clients.map(behave, range(64)))
    wait_until(lambda: metric(server, "mtmd_requests_queued") == 0)
    for number in range(0, 64, 4):
        (asked, reply), (sent, embedding), _, (_, refusal) = results[number : number + 4]
        expected = chat.generate(f"Client {number}", asked, max_new_tokens=8).text
        assert reply.json()["choices"][0]["message"]["content"] == expected
        assert relative_error(mtmd.Embedding.load(embedding.content), chat.encoder.encode(sent)) < 1e-5
        assert refusal.status_code == 400


def test_the_command_with_a_tower_alone(tiny_gguf):
    command = [MTMD, "serve", "--mmproj", tiny_gguf, "--port", "0", "-q", "--precision", "float32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            address = child.stderr.readline().split()[-1]
            with httpx2.Client(base_url=address, trust_env=False) as client:
                embedding = mtmd.Embedding.load(client.post(EMBED, content=WIDE.read_bytes()).content)
                assert client.post(CHAT, json=question("Hi")).json()["error"]["code"] == "model_not_found"
                assert client.get("/v1/models").json()["data"][0]["id"] == "tiny.gguf"
        finally:
            child.send_signal(signal.SIGTERM)
        assert child.stderr.read() == ""
    assert address.startswith("http://127.0.0.1:")
    assert relative_error(embedding, np.load(GOLDEN / "wide.npy")) < 1e-3


def test_a_busy_port_is_one_line(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = shell("mtmd", "serve", "--port", taken.getsockname()[1])
    assert (code, err.count("\n"), "cannot listen" in err) == (1, 1, True)

"""The server under slow, excessive and disconnected clients. Work is counted, and never timed."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest

import mtmd
from mtmd.encoding.runner import FusedBlock
from tests.support import WIDE, needs, noise
from tests.tools.media import flickering_gif, numbered_frame, write_video
from tests.tools.serving import connect, image_part, metric, png, question, raw_request, serving, wait_until

pytestmark = needs("fastapi")
CHAT, EMBED = "/v1/chat/completions", "/v1/image_embeddings"


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen25vl")[0], precision="float32")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A video that takes 25 batches to encode."""
    frames = (numbered_frame(number, (448, 224)) for number in range(200))
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", frames, fps=2).read_bytes()


@pytest.fixture
def block_calls(monkeypatch):
    """Records each block that runs. Each is delayed, so that a long job outlasts a client's requests."""
    calls, update = [], FusedBlock.update
    monkeypatch.setattr(
        FusedBlock, "update", lambda *args: calls.append(1) or time.sleep(0.02) or update(*args)
    )
    return calls


def count_bytes_until_closed(connection):
    total = 0
    with suppress(ConnectionResetError):
        while data := connection.recv(2**20):
            total += len(data)
    return total


def count_open_connections(server):
    return len(server.server.server_state.connections)


@needs("av")
def test_short_requests_run_between_the_batches_of_a_long_one(chat, clip, block_calls):
    with serving(chat) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.post, EMBED, content=clip)
        wait_until(lambda: block_calls)
        short = server.post(CHAT, json=question(image_part(png(noise(56, 56))), "Hi", max_tokens=30))
        assert not long.done()
        assert short.json()["usage"]["completion_tokens"] == 30
        assert mtmd.Embedding.load(long.result().content).grid.frames == 100


@needs("av")
def test_encoding_stops_within_one_block_of_a_disconnect(chat, clip, monkeypatch):
    calls, disconnected, update = [], threading.Event(), FusedBlock.update
    monkeypatch.setattr(
        FusedBlock, "update", lambda *args: calls.append(disconnected.wait(60)) or update(*args)
    )
    with serving(chat) as server:
        with connect(server, raw_request(EMBED, clip)):
            wait_until(lambda: metric(server, "mtmd_batch_items_count"))
        wait_until(lambda: not metric(server, "mtmd_requests_queued"))
        disconnected.set()
        server.service._compute.submit(int).result()
        assert len(calls) <= 1
        assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 200


def test_slow_decode_blocks_no_other_request_and_stops_on_disconnect(chat, monkeypatch):
    from mtmd.media import video

    frames, disconnected, measure = [], threading.Event(), video._milliseconds
    monkeypatch.setattr(
        video, "_milliseconds", lambda frame: frames.append(1) or (disconnected.wait(60) and measure(frame))
    )
    part = {"type": "video_url", "video_url": image_part(flickering_gif(500, 64))["image_url"]}
    with serving(chat) as server:
        with connect(server, raw_request(CHAT, json.dumps(question(part)).encode())):
            wait_until(lambda: frames)
            assert server.post(CHAT, json=question(image_part(WIDE.read_bytes()))).status_code == 200
        wait_until(lambda: not metric(server, "mtmd_requests_queued"))
        disconnected.set()
        part["video_url"] = image_part(flickering_gif(5000, 7000))["image_url"]
        assert "animation's limit" in server.post(CHAT, json=question(part)).text
        server.service._stream_decoders.shutdown()
    assert len(frames) == 1


def test_short_reply_does_not_wait_for_a_long_one(chat):
    completion_metric = 'mtmd_tokens_total{kind="completion"}'
    with (
        serving(chat) as server,
        connect(server, raw_request(CHAT, json.dumps(question("Hi", max_tokens=4000)).encode())),
    ):
        wait_until(lambda: metric(server, completion_metric))
        reply = server.post(CHAT, json=question("Hello")).json()["choices"][0]["message"]["content"]
        assert metric(server, completion_metric) < 4000
    assert reply == chat.generate("Hello", max_new_tokens=8).text


@pytest.fixture(scope="module")
def large_request():
    """A request whose 9 MB response exceeds the socket buffers."""
    return raw_request(EMBED, png(noise(8, 8).resize((2000, 2000))))


def test_unread_response_bytes_are_bounded(encoder, large_request):
    with serving(encoder=encoder, max_unsent_bytes=20_000_000) as server, ExitStack() as stack:
        clients = []
        for count in range(1, 9):
            clients.append(stack.enter_context(connect(server, large_request, receive_bytes=4096)))
            wait_until(lambda count=count: metric(server, 'mtmd_requests_total{route="/v1/image') == count)
        unsent = sum(
            connection.transport.get_write_buffer_size()
            for connection in list(server.server.server_state.connections)
        )
        assert 0 < unsent <= 20_000_000
        assert count_bytes_until_closed(clients[0]) < 8_000_000


def test_idle_connections_time_out(encoder, large_request):
    with serving(encoder=encoder, patience_seconds=0.4) as server, ExitStack() as stack:
        health = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
        requests = b"", b"POST / HT", health + b"GET /hea", large_request
        clients = [stack.enter_context(connect(server, request, receive_bytes=4096)) for request in requests]
        clients[-1].recv(1)
        wait_until(lambda: not count_open_connections(server))
        assert all(count_bytes_until_closed(client) < 8_000_000 for client in clients)


def test_idle_connections_do_not_block_new_requests(encoder):
    with serving(encoder=encoder, max_connections=8) as server, ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(20)]
        assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 200
        assert count_bytes_until_closed(clients[0]) == 0
        assert count_open_connections(server) <= 8


def test_stalled_uploads_are_bounded_and_do_not_block_new_requests(encoder):
    with serving(encoder=encoder, max_queue=2, max_body_bytes=10**6) as server, ExitStack() as stack:
        clients = []
        for _ in range(5):
            clients.append(
                stack.enter_context(connect(server, raw_request(EMBED, bytes(900_000), length=10**6)))
            )
            assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 200
        assert clients[0].recv(12) == b"HTTP/1.1 408"


def test_sigint_stops_a_busy_server_with_openai_errors(tiny):
    program = (
        "import signal, sys, mtmd.cli.main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(mtmd.cli.main.main())"
    )
    flags = "--port", "0", "-q", "-m", tiny("qwen25vl")[0], "-c", "100000", "--parallel", "2"
    command = [sys.executable, "-c", program, "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            address = child.stderr.readline().split()[-1]
            with (
                httpx2.Client(base_url=address, trust_env=False, timeout=120) as client,
                ThreadPoolExecutor(4) as pool,
            ):
                requests = [question("Hi", max_tokens=99_000, stream=bool(n % 2)) for n in range(4)]
                responses = [pool.submit(client.post, CHAT, json=request) for request in requests]
                wait_until(lambda: metric(client, "mtmd_requests_queued") == 4)
                child.send_signal(signal.SIGINT)
                bodies = [response.result().text.split("data: ")[-1] for response in responses]
            assert {json.loads(body)["error"]["code"] for body in bodies} == {"shutting_down"}
            assert child.wait(60) == 130
            assert child.stderr.read().strip() == ""
        finally:
            child.kill()

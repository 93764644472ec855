"""What the server refuses. Every address here is one that the test itself listens on."""

import base64
import logging
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mtmd
from tests.support import INPUTS, WIDE, needs, noise
from tests.tools.serving import image_part, metric, png, question, raw_request, serving, wait_until

pytestmark = needs("fastapi")
CHAT, EMBED = "/v1/chat/completions", "/v1/image_embeddings"
SMALL = image_part(png(noise(64, 64)))


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0], precision="float32", context=200, max_image_pixels=10**6)


@pytest.fixture(scope="module")
def server(chat):
    with serving(chat, max_media=2, max_body_bytes=10**6) as client:
        yield client


def embeds(content):
    return {"type": "image_embeds", "image_embeds": base64.b64encode(content).decode()}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([], "the body"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages.0.role"),
        (question({"type": "input_audio"}), "input_audio"),
        (question({"type": "image", "path": str(WIDE)}), "expected tags"),
        (question("Hi", temperature=-1), "temperature"),
        (question("Hi", max_tokens="8"), "max_tokens"),
        (question("Hi", stop=[""]), "stop"),
        (question("Hi", stop=["a"] * 17), "at most 16"),
        (question("Hi", stop="a" * 257), "at most 256"),
        (question(*["a"] * 4097), "at most 4096"),
        ({"messages": [{"role": "user", "content": ""}] * 4097}, "at most 4096"),
        (question("Hi", n=17), "less than or equal to 16"),
        (question("Hi", min_tokens=3), "does not offer min_tokens"),
        (question("Hi", structured_outputs={"regex": "a"}), "does not offer structured_outputs.regex"),
        (question("Hi", mm_processor_kwargs={"do_resize": False}), "mm_processor_kwargs.do_resize"),
        (question("Hi", mm_processor_kwargs={"fps": 0}), "mm_processor_kwargs.fps"),
        (question("Hi", chat_template_kwargs={"messages": []}), "chat_template_kwargs.messages"),
        (question("Hi", grammar='root ::= "a"'), "does not offer grammar"),
        (question("Hi", guided_choice=["a"]), "does not offer guided_choice"),
        (question(SMALL, json_schema={"uniqueItems": True}), "not supported"),
        (question("Hi", response_format={"type": "json_schema"}), "needs json_schema.schema"),
        (question("Hi", json_schema={}, guided_json={"type": "null"}), "only one of"),
        (question("Hi", tool_choice="required"), "that tools lacks"),
        (question("Hi", tools=[{"type": "function", "function": {"name": "a"}}] * 513), "at most 512"),
        (question("Hi", top_logprobs=21), "top_logprobs"),
        (question({"type": "file", "file": {"file_id": "a"}}), "file_data"),
        (question("x" * 300), "the context holds 200"),
        (question("x" * 10_000), "10000 characters"),
        (question(*(image_part(png(noise(32, 32, n))) for n in range(3))), "over 2 pictures"),
        (question(image_part(png(noise(480, 480)))), "the context holds 200"),
        (question(image_part(png(noise(1, 1).resize((1001, 1000))))), "over the limit of 1,000,000"),
        (
            question(SMALL, image_part((INPUTS / "refused/truncated.jpg").read_bytes())),
            "image_url 2: the picture",
        ),
        (question(image_part("data:image/png;base64,@@")), "damaged base64"),
        (question(image_part(str(WIDE))), "reads no paths"),
        (question(image_part(WIDE.as_uri())), "reads no paths"),
        (question({"type": "video_url", "video_url": str(WIDE)}), "reads no paths"),
        (question({"type": "image_embeds", "image_embeds": str(WIDE)}), "must be base64"),
        (question({"type": "image_embeds", "image_embeds": {"image_embeds": ""}}), "valid string"),
        (question(embeds(pickle.dumps(list(range(99))))), "not an embedding"),
    ],
)
def test_a_bad_request_is_a_400_before_the_tower_runs(server, body, cause):
    response = server.post(CHAT, json=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in response.json()["error"]["message"]
    assert metric(server, "mtmd_batch_items_count") == 0


def test_a_wrong_embedding_is_a_400(server, chat):
    good = chat.encoder.encode(noise(64, 64))
    wrong = {
        "wide": replace(good, values=good.values[:, :7]),
        "finite": replace(good, values=good.values / 0),
        "under 1e12": replace(good, values=good.values * 1e30),
        "mimovl's": replace(good, layout=replace(good.layout, family="mimovl")),
        "pooled": good.pooled(),
        "damaged": replace(good, values=good.values[1:]),
        "unknown family": replace(good, layout=replace(good.layout, family="other")),
    }
    for cause, embedding in wrong.items():
        response = server.post(CHAT, json=question(embeds(embedding.to_bytes())))
        assert (response.status_code, cause in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        (CHAT, b"\xff{", 400),
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (EMBED, b"", 400),
        (f"{EMBED}?dtype=int4", b"x", 400),
        (EMBED, bytes(10**6 + 1), 413),
        (EMBED, [bytes(10**5)] * 11, 413),  # in chunks, of no stated length
        ("/v1/absent", b"", 404),
        ("/health", b"", 405),
    ],
    ids=range(9),
)
def test_a_bad_body_gets_an_openai_error(server, path, content, status):
    response = server.post(path, content=content)
    assert (response.status_code, set(response.json()["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )


def test_a_client_can_lower_the_budget_and_not_raise_it(encoder):
    with serving(encoder=encoder, max_media_tokens=30) as server:
        queries = "?max_tokens=9", "", "?max_tokens=9999"
        files = [server.post(EMBED + query, content=png(noise(320, 320))).content for query in queries]
    assert [len(mtmd.Embedding.load(file)) for file in files] == [9, 25, 25]


def test_a_fault_of_the_servers_is_a_500_and_it_goes_on(encoder, monkeypatch):
    with serving(encoder=encoder) as server:
        with monkeypatch.context() as patches:
            patches.setattr("mtmd.encoding.runner.EncoderRunner.__call__", None)
            response = server.post(EMBED, content=WIDE.read_bytes())
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 200


def test_a_layout_that_its_family_never_makes_is_refused(tiny):
    chat = mtmd.load_chat(tiny("smolvlm2")[0])
    good = chat.encoder.encode(mtmd.Video([WIDE]))
    with pytest.raises(mtmd.PromptError, match="not one that smolvlm2 makes"):
        chat.generate(
            "Hi", replace(good, layout=good.layout.of(replace(good.layout.main, timestamps=(0.0, 1.0))))
        )


def test_the_key(encoder):
    with serving(encoder=encoder, api_key="secret") as server:
        for given, status in (
            ("", 401),
            ("Bearer secre", 401),
            ("Basic secret", 401),
            ("Bearer secret", 200),
        ):
            assert server.get("/v1/models", headers={"Authorization": given}).status_code == status
        assert [server.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
        assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 401


def test_a_full_queue_is_a_429_until_there_is_room(encoder):
    busy = threading.Event()
    with serving(encoder=encoder, max_queue=1) as server, ThreadPoolExecutor(1) as other:
        server.service._compute.submit(busy.wait, 60)
        first = other.submit(server.post, EMBED, content=WIDE.read_bytes())
        wait_until(lambda: metric(server, "mtmd_requests_queued"))
        refused = server.post(EMBED, content=WIDE.read_bytes())
        busy.set()
        assert (refused.status_code, first.result().status_code) == (429, 200)
        wait_until(lambda: not metric(server, "mtmd_requests_queued"))
        assert server.post(EMBED, content=WIDE.read_bytes()).status_code == 200


def test_a_body_that_never_ends_is_a_408(encoder):
    with (
        serving(encoder=encoder, patience_seconds=0.2) as server,
        socket.create_connection((server.base_url.host, server.base_url.port)) as client,
    ):
        client.sendall(raw_request(EMBED, b"half", length=8))
        assert client.recv(12) == b"HTTP/1.1 408"


@contextmanager
def picture_host():
    """Serve a picture, and redirect `/to/URL`. Yield the host, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if target else 404 if self.path == "/absent" else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(bytes(20_000) if self.path == "/large" else png(noise(40, 40)))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()


def test_a_fetch_that_never_ends_is_a_400(chat):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with serving(chat, hosts=(host,), patience_seconds=0.3) as server:
            response = server.post(CHAT, json=question(image_part(f"http://{host}/a.png")))
    assert (response.status_code, "cannot fetch" in response.text) == (400, True)


def test_only_named_hosts_are_fetched_from(chat, server, monkeypatch):
    with (
        picture_host() as (named, _),
        picture_host() as (other, asked),
        serving(chat, hosts=(named,), max_body_bytes=15_000) as fetching,
    ):
        monkeypatch.setenv("http_proxy", f"http://{other}")
        monkeypatch.setenv("no_proxy", "")
        for url, outcome in {
            f"http://{named}/a.png": "choices",
            f"http://{named}/to//a.png": "choices",
            f"http://{other}/a.png": "host_not_allowed",
            f"http://{named}@{other}/a.png": "host_not_allowed",
            f"http://{named}/to/http://{other}/a.png": "host_not_allowed",
            f"http://{named}/to/{WIDE.as_uri()}": "reads no paths",
            f"http://{named}/loop": "redirects",
            f"http://{named}/absent": "answered 404",
            f"http://{named}/large": "body_too_large",
        }.items():
            assert outcome in fetching.post(CHAT, json=question(image_part(url))).text, url
        assert "host_not_allowed" in server.post(CHAT, json=question(image_part(f"http://{other}/"))).text
    assert asked == []


def test_no_password_or_query_is_printed(chat, caplog, monkeypatch):
    with picture_host() as (host, _), serving(chat, hosts=(host,)) as server:
        monkeypatch.setattr(logging.getLogger("uvicorn.access"), "handlers", [caplog.handler])
        with caplog.at_level("INFO", "uvicorn.access"):
            urls = [
                f"http://me:{word}@{host}{'/to/' * 7}/?sig=secret"
                for word in ("secret", "secret/a", "secret#a")
            ]
            said = [server.post(f"{CHAT}?sig=secret", json=question(image_part(url))) for url in urls]
    assert [response.status_code for response in said] == [400] * 3
    assert CHAT in caplog.text
    assert "secret" not in caplog.text + "".join(response.text for response in said)

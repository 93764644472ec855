"""Warnings reach the client in every response format, and an error's advice works."""

import json

import pytest

import mtmd
from tests.support import needs, relative_error, script
from tests.tools.media import pdf_bytes, write_ogg_with_a_hole
from tests.tools.serving import question, serving
from tests.tools.tiny_listeners import babble

pytestmark = needs("fastapi")
EMBED = "/v1/image_embeddings"


@needs("pypdfium2")
def test_image_embeddings_encodes_the_selected_page(plain_chat):
    pdf = pdf_bytes("", "0 0 50 50 re f")
    expected = plain_chat.encoder.encode(mtmd.pages(pdf)[1], max_tokens=16)
    with serving(encoder=plain_chat.encoder) as server:
        message = server.post(EMBED, content=pdf).json()["error"]["message"]
        response = server.post(f"{EMBED}?page=2&max_tokens=16", content=pdf)
        out_of_range = server.post(f"{EMBED}?page=3", content=pdf)
    assert "?page=N" in message
    assert "chat" not in message
    assert relative_error(mtmd.Embedding.load(response.content), expected) < 1e-5
    assert "its pages are 1 to 2" in out_of_range.text


@needs("av")
@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:.*seconds are missing")
@pytest.mark.parametrize("response_format", ["text", "srt", "vtt"])
def test_plain_transcripts_have_the_warnings_of_json(transcriber, tmp_path, response_format):
    write_ogg_with_a_hole(path := tmp_path / "a.ogg", 0 * babble(10))
    with serving(transcriber=transcriber) as server:

        def transcribe(**fields):
            files = {"file": path.read_bytes()}
            return server.post("/v1/audio/transcriptions", files=files, data={"unknown": "1"} | fields)

        expected = transcribe().json()["warnings"]
        response = transcribe(response_format=response_format)
    assert "seconds are missing" in expected[0]
    assert json.loads(response.headers["X-Warnings"]) == expected


def test_verbosity_is_reported_as_ignored(server):
    response = server.post("/v1/chat/completions", json=question("Hi", verbosity="low"))
    assert response.json()["warnings"] == ["verbosity: this model has no such setting, so it was ignored"]


@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_a_reasoning_alias_reaches_the_template(calling_chat, monkeypatch, key):
    script(calling_chat, monkeypatch, "Yes")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", key: "Pondering"}]
    with serving(calling_chat) as server:
        server.post("/v1/chat/completions", json={"messages": messages})
    assert "Pondering" in calling_chat.last_prompt

"""`POST /v1/embeddings`, through the clients that people use."""

import base64
import subprocess

import httpx2
import pytest
import torch
from torch.nn import functional

import mtmd
from mtmd.preprocess.budget import Budget
from tests.support import WIDE, needs, noise, relative_error
from tests.tools.folders import MTMD
from tests.tools.media import pdf_bytes, saved
from tests.tools.serving import image_part, openai_client, png, question, serving

pytestmark = needs("fastapi")
ROUTE, PICTURE = "/v1/embeddings", image_part(WIDE.read_bytes())


@pytest.fixture(scope="module")
def retriever(tiny):
    return mtmd.load_retriever(tiny("siglip")[0], precision="float32")


@pytest.fixture
def server(retriever):
    with serving(retriever=retriever) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_the_openai_client_gets_sentences_and_pictures_in_order(server, retriever, options):
    texts = [f"cat {number}" for number in range(20)]
    inputs = [PICTURE, *texts, PICTURE["image_url"]["url"]]
    answer = openai_client(server).embeddings.create(model="any", input=inputs, **options)
    picture = retriever.encode_media([WIDE])
    expected = torch.cat([picture, retriever.encode_text(texts), picture])
    assert relative_error([item.embedding for item in answer.data], expected) < 1e-5
    assert answer.usage.prompt_tokens == 2 * 16 + sum(len(text) + 1 for text in texts)


def test_bare_base64_is_a_picture(server, retriever):
    files = [saved(noise(64, 64, seed), kind) for seed, kind in enumerate(("JPEG", "JPEG", "PNG"))]
    first, second, third = (base64.b64encode(file).decode() for file in files)
    answer = openai_client(server).embeddings.create(
        model="any", input=[f"b'{first}'", second.replace("/", "_"), {"image": f" {third}"}]
    )
    assert relative_error([item.embedding for item in answer.data], retriever.encode_media(files)) < 1e-5


@needs("pypdfium2")
def test_a_document_is_one_vector_with_its_pages_beside_it(server, retriever):
    pdf = pdf_bytes("", "0 0 50 50 re f", "50 0 99 99 re f")
    url, expected = (
        f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}",
        retriever.encode_media(mtmd.pages(pdf)),
    )
    inputs = [url, {"type": "file", "file": {"file_data": url, "pages": "3"}}, "x" * 999]
    answer = openai_client(server).embeddings.create(model="any", input=inputs, encoding_format="float")
    whole, last, _ = answer.data
    assert relative_error(whole.embedding, functional.normalize(expected.mean(0), dim=0)) < 1e-5
    assert relative_error([page["embedding"] for page in whole.pages], expected) < 1e-5
    assert (last.pages[0]["page"], relative_error(last.embedding, expected[2]) < 1e-5) == (3, True)
    assert "only the first" in answer.warnings[0]


def test_langchain_sends_openais_tokens(server, retriever, monkeypatch):
    """A table of bytes stands in for the one that tiktoken would download."""
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    table = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in ("get_encoding", "encoding_for_model"):
        monkeypatch.setattr(tiktoken, name, lambda _: table)
    client, texts = OpenAIEmbeddings(base_url=f"{server.base_url}/v1", api_key="none"), ["a cat", "é"]
    assert relative_error(client.embed_documents(texts), retriever.encode_text(texts)) < 1e-5
    assert relative_error([client.embed_query("a cat")], retriever.encode_text(["a cat"])) < 1e-5
    assert "check_embedding_ctx_length" in server.post(ROUTE, json={"input": [999]}).text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input"),
        ({"input": {"image": "a.png"}}, "data URL"),
        ({"input": '{"image": "a.png"}'}, "data URL"),
        ({"input": "https://example.com/a.jpg"}, "image_url part"),
        ({"input": {"image": "a", "text": "b"}}, "one of text and image"),
        ({"input": "a", "pages": "2"}, "file's part"),
        ({"input": "a", "normalize": False}, "normalize"),
        ({"input": {"type": "file", "file": {"file_data": "AAAA", "page": 2}}}, "takes `pages`"),
        ({"input": ""}, "must have from 1"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a" * (2**20 + 1)}, "characters"),
        ({"input": [image_part(png(noise(8, 8, n))) for n in range(17)]}, "over 16 pictures"),
        ({"input": image_part(b"not a picture")}, "image_url 1"),
        ({"input": image_part(str(WIDE))}, "reads no paths"),
        ({"input": "data:application/pdf;base64,JVBERi0="}, "image_url 1"),
        ({"input": "a", "dimensions": 8}, "have 64 dimensions"),
    ],
)
def test_a_bad_request_is_refused(server, fields, cause):
    response = server.post(ROUTE, json=fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_qwens_vectors_can_be_cut_and_a_chat_runs_beside(tiny):
    retriever = mtmd.load_retriever(tiny("qwen3vl_embedding")[0], precision="float32")
    expected = torch.cat([retriever.encode_text(["a cat"]), retriever.encode_media([WIDE])])
    with serving(mtmd.load_chat(tiny("qwen25vl")[0]), retriever=retriever) as server:
        data = server.post(ROUTE, json={"input": ["a cat", PICTURE], "dimensions": 8}).json()["data"]
        assert server.post("/v1/chat/completions", json=question(PICTURE)).status_code == 200
    assert relative_error([item["embedding"] for item in data], functional.normalize(expected[:, :8])) < 1e-5


def test_a_chats_budget_is_not_the_retrievers(tiny, retriever):
    with serving(mtmd.load_chat(tiny("qwen25vl")[0]), retriever=retriever, budget=Budget(None, 4)) as server:
        assert server.post(ROUTE, json={"input": PICTURE}).status_code == 200
        with_pictures = {"messages": [{"role": "user", "content": "Hi", "images": ["AAAA"]}]}
        assert "images" in server.post("/v1/chat/completions", json=with_pictures).json()["error"]["message"]
        assert (
            server.post("/v1/responses", content='{"input": "x", "metadata": {"a": NaN}}').status_code == 400
        )


def test_a_server_without_a_retriever_says_so(encoder):
    with serving(encoder=encoder) as server:
        assert "--retriever" in server.post(ROUTE, json={"input": "a cat"}).json()["error"]["message"]


def test_the_command_takes_a_retriever_as_its_model(tiny):
    command = [MTMD, "serve", "-m", tiny("clip")[0], "--port", "0", "-q"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            with httpx2.Client(base_url=child.stderr.readline().split()[-1], trust_env=False) as client:
                assert len(client.post(ROUTE, json={"input": PICTURE}).json()["data"][0]["embedding"]) == 48
                assert ROUTE in client.post("/v1/chat/completions", json=question("Hi")).text
        finally:
            child.terminate()

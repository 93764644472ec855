"""An index over HTTP, and who may reach it."""

import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.index.conftest import embed, found, siglip  # noqa: F401
from tests.support import CAT, GOLDEN, ROCKET, needs, noise
from tests.tools.serving import image_part, question, serving

pytestmark = needs("fastapi")


@pytest.fixture
def index(embed):  # noqa: F811
    shutil.copy(GOLDEN / "cat-rocket.mp4", "photos")
    embed()
    return Path("index")


def search(server, **fields):
    return server.post("/v1/search", json=fields).json()["hits"]


@needs("av")
def test_hits_are_the_commands_and_files_come_by_id(index, shell):
    with serving(index=index) as server:
        hits = search(server, text="a cat")
        assert [(h["name"], h["score"]) for h in hits] == [
            (h["name"], h["score"]) for h in found(shell, index, "a cat")
        ]
        assert not any("path" in hit for hit in hits)
        [rocket] = search(server, image=image_part(ROCKET.read_bytes())["image_url"]["url"], k=1)
        assert (rocket["name"], search(server, like=rocket["id"], k=1)[0]["id"]) == (
            "photos/rocket.jpg",
            rocket["id"],
        )
        picture = server.get(f"/v1/items/{rocket['id']}/picture?side=100")
        assert Image.open(io.BytesIO(picture.content)).size == (100, 67)
        [video] = (hit for hit in hits if hit["kind"] == "video")
        [moment] = search(server, like=video["id"], seconds=video["seconds"], k=1)
        assert (moment["seconds"], moment["score"]) == (video["seconds"], pytest.approx(1))
        part = server.get(f"/v1/items/{video['id']}/video", headers={"Range": "bytes=4-7"})
        assert (part.status_code, part.content) == (206, b"ftyp")
        assert (
            server.get(f"/v1/items/{video['id']}/video").content == (GOLDEN / "cat-rocket.mp4").read_bytes()
        )
        for path in ("0/picture", "photos%2Fcat.png/picture", f"{rocket['id']}/video", f"{CAT}/picture"):
            assert server.get(f"/v1/items/{path}").status_code == 404
        for fields in (
            {},
            {"text": " "},
            {"image": str(CAT)},
            {"text": "a", "like": "b"},
            {"image": "data:,a"},
        ):
            assert server.post("/v1/search", json=fields).status_code == 400
        assert (
            server.get(f"/v1/items/{rocket['id']}/picture?side=9999").json()["error"]["param"] == "query.side"
        )


@needs("av")
def test_an_id_outlasts_a_run_and_never_shows_another_file(index, embed):  # noqa: F811
    with serving(index=index) as server:
        ids = {Path(hit["name"]).name: hit["id"] for hit in search(server, text="a")}
        before = server.get(f"/v1/items/{ids['wide.png']}/picture").content
        Path("photos/cat.png").unlink()
        noise(64, 64).save("photos/new.png")
        embed("--prune")
        indexed = (rocket := Path("photos/rocket.jpg")).stat()
        noise(16, 16).save(rocket)
        os.truncate(rocket, indexed.st_size)
        os.utime(rocket, ns=(indexed.st_atime_ns, indexed.st_mtime_ns))
        noise(64, 64, 1).save("photos/tall.png")
        assert "photos/new.png" in [hit["name"] for hit in search(server, text="a")]
        assert server.get(f"/v1/items/{ids['wide.png']}/picture").content == before
        for name in ("cat.png", "tall.png", "rocket.jpg"):
            response = server.get(f"/v1/items/{ids[name]}/picture")
            assert (response.status_code, "photos" in response.text) == (404, False)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "proxy.example", "Origin": "https://proxy.example"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_on_loopback_other_sites_are_refused(plain_chat, headers, status):
    with serving(plain_chat, origins=("https://proxy.example",)) as server:
        responses = (
            server.get("/", headers=headers),
            server.post("/v1/chat/completions", json=question("Hi"), headers=headers),
        )
    assert [response.status_code for response in responses] == [status] * 2
    assert "default-src 'none'" in responses[0].headers["Content-Security-Policy"]


@needs("av")
def test_a_key_guards_all_but_the_page(index):
    with serving(index=index, api_key="key") as server:
        [hit] = server.post(
            "/v1/search", json={"text": "a", "k": 1}, headers={"Authorization": "Bearer key"}
        ).json()["hits"]
        guarded = "/v1/abilities", *(f"/v1/items/{hit['id']}/{what}" for what in ("picture", "video"))
        assert [server.get(path).status_code for path in ("/", "/page.js", *guarded)] == [200] * 2 + [401] * 3


def test_an_index_needs_a_key_where_others_could_reach_it(shell, monkeypatch):
    monkeypatch.delenv("MTMD_API_KEY", raising=False)
    assert (
        "any web site could see"
        in shell("mtmd", "serve", "--index", "a", "--port", 0, "--allow-origin", "*")[2]
    )
    monkeypatch.setattr("mtmd.cli.serve._is_on_loopback", lambda _: False)
    assert "other machines could see" in shell("mtmd", "serve", "--index", "a", "--port", 0)[2]

"""Other servers' fields, long chats, warnings and the description, through the `openai` client."""

import base64
import json

import pytest

import mtmd
from tests.server.test_tools import TOOLS, Pet
from tests.support import GOLDEN, INPUTS, WIDE, needs, noise
from tests.tools.serving import image_part, metric, openai_client, png, question, serving

pytestmark = needs("fastapi")


def create(server, *parts, extra=None, **fields):
    return openai_client(server).chat.completions.create(**question(*parts, **fields), extra_body=extra)


def test_processor_options_are_the_parts_defaults(server):
    picture = image_part(png(noise(320, 320)))

    def tokens(part, **options):
        return create(server, part, extra={"mm_processor_kwargs": options}).usage.prompt_tokens

    usual = tokens(picture)
    assert tokens(picture, max_pixels=160**2) == usual - 75
    assert tokens(picture, min_pixels=640**2) == usual + 300
    assert tokens(picture | {"max_pixels": 320**2}, max_pixels=160**2) == usual


@needs("av")
def test_processor_options_for_a_video(server, plain_chat):
    url = (
        f"data:video/mp4;base64,{base64.b64encode((clip := GOLDEN / 'cat-rocket.mp4').read_bytes()).decode()}"
    )
    part, video = {"type": "video_url", "video_url": {"url": url}}, mtmd.Video(clip, fps=4)
    steps = plain_chat.encoder.encode(video).grid.frames
    for options, budget in (({}, None), ({"max_pixels": 6 * 32**2}, 6 * steps)):
        found = create(server, part, "Hi", extra={"mm_processor_kwargs": {"fps": 4} | options})
        expected = plain_chat.generate("Hi", video, max_new_tokens=1, image_max_tokens=budget)
        assert found.usage.prompt_tokens == expected.prompt_tokens


def test_structured_outputs(server):
    for schema in (Pet.model_json_schema(), json.dumps(Pet.model_json_schema())):
        found = create(server, "Hi", max_tokens=-1, extra={"structured_outputs": {"json": schema}})
        assert Pet.model_validate_json(found.choices[0].message.content)


def test_several_choices_share_one_encoding(server):
    parts, fields = (image_part(WIDE.read_bytes()), "Hi"), {"temperature": 2, "seed": 5}
    found = create(server, *parts, n=3, **fields)
    texts = [choice.message.content for choice in found.choices]
    assert texts == [
        create(server, *parts, temperature=2, seed=s).choices[0].message.content for s in (5, 6, 7)
    ]
    assert (len(set(texts)), found.usage.completion_tokens, metric(server, "mtmd_batch_items_sum")) == (
        3,
        24,
        1,
    )
    streamed = ["", "", ""]
    for chunk in create(server, *parts, n=3, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_a_long_chat_goes_past_the_limit_on_new_pictures(server):
    client, messages = openai_client(server), []
    for turn in range(18):
        messages.append({"role": "user", "content": [image_part(png(noise(32, 32, turn)))]})
        messages.append(
            client.chat.completions.create(model="a", messages=messages, max_tokens=1).choices[0].message
        )
    assert metric(server, "mtmd_batch_items_sum") == 18


@pytest.mark.filterwarnings("ignore:.*animated")
def test_what_was_dropped_or_shrunk_is_told_each_time(plain_chat):
    gif, large = (INPUTS / "animated.gif").read_bytes(), png(noise(320, 320))
    with serving(plain_chat, max_media_tokens=49) as server:
        for parts, names in (((gif, large), (1, 2)), ((large, gif), (2, 1))):  # and again from the cache
            found = create(server, *map(image_part, parts), tools=TOOLS, extra={"frobnicate": 1}).warnings
            assert sorted(found[:2], key=len) == [
                f"image_url {names[1]}: it was shrunk from 100 tokens to 49, to fit the budget",
                f"image_url {names[0]}: it is animated, and only its first frame is used; "
                "for all of it, pass it as a video_url part",
            ]
            assert [warning.partition(":")[0] for warning in found[2:]] == ["frobnicate", "tools"]
        assert "shrunk" in next(create(server, image_part(large), stream=True)).warnings[0]
        content = [{"type": "input_image", "image_url": image_part(large)["image_url"]["url"]}]
        asked = {"model": "a", "input": [{"role": "user", "content": content}], "max_output_tokens": 1}
        assert "shrunk" in openai_client(server).responses.create(**asked).warnings[0]
        assert "shrunk" in server.post("/v1/image_embeddings", content=large).headers["X-Warnings"]
        assert "warnings" not in create(server, "Hi", user="a").model_extra
    options = {"max_new_tokens": 1, "image_max_tokens": 49}
    for reply in (
        plain_chat.generate("Hi", gif, **options),
        *plain_chat.generate_many("Hi", [gif], **options),
    ):
        assert ["first frame" in warning for warning in reply.warnings] == [True]


def test_the_towers_progress_comes_before_the_words(server, monkeypatch):
    monkeypatch.setattr("mtmd.server.replies._PROGRESS_SECONDS", 0)
    chunks = list(
        create(server, image_part(png(noise(960, 960))), stream=True, extra={"return_progress": True})
    )
    shares = [chunk.tower_progress for chunk in chunks if not chunk.choices]
    assert (shares, shares[-1], chunks[len(shares)].choices[0].delta.role) == (sorted(shares), 1, "assistant")
    assert any(0 < share < 0.99 for share in shares)


def test_every_route_is_described(server):
    import jsonschema

    document = server.get("/openapi.json").json()
    listed = server.get("/absent").json()["error"]["message"].partition("the routes are ")[2].split(", ")
    assert {*listed, "GET /"} <= {
        f"{m.upper()} {path}" for path, own in document["paths"].items() for m in own
    }
    references = {part.partition('"')[0] for part in json.dumps(document).split("#/components/schemas/")[1:]}
    assert references <= document["components"]["schemas"].keys()
    for path, good in (
        ("chat/completions", question("Hi")),
        ("responses", {"input": "Hi"}),
        ("embeddings", {"input": ["a"]}),
    ):
        schema = document["paths"][f"/v1/{path}"]["post"]["requestBody"]["content"]["application/json"][
            "schema"
        ]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        assert (validator.is_valid(good), validator.is_valid({})) == (True, False)
        assert validator.is_valid(good | {"messages": [{"role": "user", "content": "Hi"}]})

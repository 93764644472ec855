"""The latest release's documented interface still exists. It may only grow."""

import json
import re

import pytest

import mtmd
from mtmd.models.families import FAMILIES
from tests.support import TALL, needs
from tests.tools import released
from tests.tools.serving import png, question, serving

RECORDED = json.loads(released.RECORD_PATH.read_text())


def sort_keyword_only(parameters):
    """No caller can observe the order of keyword-only parameters."""
    return sorted(parameters, key=lambda parameter: parameter if "KEYWORD_ONLY" in parameter else "")


def test_names_and_signatures(tiny_folder):
    current = released.describe_python_names(tiny_folder)
    for name, expected in RECORDED["python"].items():
        assert name in current
        if expected is not None:
            without_additions = [p for p in current[name] if p in expected or "KEYWORD_ONLY = " not in p]
            assert sort_keyword_only(without_additions) == sort_keyword_only(expected), name


def test_flags():
    current = released.describe_flags()
    for flag, recorded in RECORDED["flags"].items():
        compatible_nargs = {recorded["nargs"], "*" if recorded["nargs"] == "+" else recorded["nargs"]}
        assert current[flag]["nargs"] in compatible_nargs, flag
        assert current[flag]["default"] == recorded["default"] or recorded["required"], flag
        assert current[flag]["required"] <= recorded["required"], flag
        assert not current[flag]["choices"] or set(recorded["choices"]) <= set(current[flag]["choices"]), flag


@needs("fastapi")
def test_routes(tiny):
    with serving(mtmd.load_chat(tiny("qwen3vl")[0])) as server:
        responses = [
            server.head("/health"),
            *map(server.get, ("/", "/health", "/metrics", "/v1/abilities", "/v1/models")),
            server.post("/v1/chat/completions", json=question("Hi")),
            server.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 4}),
            server.post("/v1/image_embeddings", content=png(mtmd.read_image(TALL))),
        ]
        paths = server.get("/openapi.json").json()["paths"]
    assert {response.status_code for response in responses} == {200}
    for route in ("audio/transcriptions", "embeddings", "search", "items/{}/picture", "items/{}/video"):
        assert f"/v1/{route}" in {re.sub(r"\{.*\}", "{}", path) for path in paths}


def test_record_covers_every_released_family():
    families = {tower["config"]["family"] for tower in RECORDED["towers"].values()} | {"mimo_audio"}
    assert len(families) == 37
    assert families <= set(FAMILIES)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=needs("av") if n in released.AUDIO_TOWERS else ()) for n in RECORDED["towers"]],
)
def test_fingerprint_settings_and_sizes(source, tmp_path, name):
    recorded = RECORDED["towers"][name]
    current = released.describe_tower(name, source(name), tmp_path)
    assert current["fingerprint"] == recorded["fingerprint"]
    assert current["sizes"] == recorded["sizes"]
    assert current["parameters"] == recorded["parameters"]
    assert {setting: current["config"][setting] for setting in recorded["config"]} == recorded["config"]

    overrides = {k: v for k, v in recorded["config"].items() if v is not None and k != "family"}
    for config in (mtmd.load(source(name)).config, mtmd.load(source(name), overrides=overrides).config):
        for setting, value in recorded["config"].items():
            is_float = isinstance(value[0] if value and isinstance(value, list) else value, float)
            expected = pytest.approx(value, rel=1e-4) if is_float else value  # an index rounds floats
            assert json.loads(json.dumps(getattr(config, setting))) == expected, setting


@needs("av")
def test_mimo_audio_sizes_and_values(hearing_mimo, tmp_path):
    current = released.describe_mimo_audio(hearing_mimo, tmp_path)
    assert current["sizes"] == RECORDED["mimo_audio"]["sizes"]
    assert current["values"] == pytest.approx(RECORDED["mimo_audio"]["values"], rel=1e-4)

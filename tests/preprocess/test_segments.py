"""An item's segments, and their stored form."""

import json

import pytest

import mtmd
from mtmd.embedding.layout_json import layout_from_json, layout_to_json
from mtmd.types import Overview, StitchedTiles, TileGrid, VideoFrames, WholePicture
from tests.support import noise

PICTURE = {
    "family": "smolvlm",
    "grid": [1, 8, 8],
    "merge_size": 2,
    "source_size": [300, 100],
    "resized_size": [256, 128],
    **dict.fromkeys(("tiles", "content_size", "timestamps", "duration", "time_step", "overview")),
}
TILES = {"grid": [3, 8, 8], "tiles": [1, 2]}
SLICES = {"grid": [2, 8, 8], "tiles": [1, 2], "overview": [1, 4, 6]}
VIDEO = {"grid": [2, 8, 8], "timestamps": [0.0, 0.5, 1.0, 1.5], "duration": 2.0, "time_step": 4.0}


@pytest.mark.parametrize(
    ("stored", "segments"),
    [
        ({}, [(WholePicture, 16)]),
        (TILES, [(TileGrid, 32), (Overview, 16)]),
        (SLICES, [(Overview, 6), (TileGrid, 32)]),
        (TILES | {"family": "llava_next", "content_size": [256, 64]}, [(StitchedTiles, 16 + 2 * (8 + 1))]),
        (VIDEO, [(VideoFrames, 32)]),
    ],
)
def test_a_stored_layout_gives_typed_segments_and_back(stored, segments):
    layout = layout_from_json(PICTURE | stored)
    assert [(type(segment), segment.tokens) for segment in layout.segments] == segments
    assert json.loads(json.dumps(layout_to_json(layout))) == PICTURE | stored


@pytest.mark.parametrize(
    "stored",
    [
        {"grid": [2, 8, 8]},
        {"grid": [1, 7, 8]},
        {"merge_size": 0},
        {"content_size": [257, 1]},
        {"overview": [1, 4, 6]},
        TILES | {"tiles": [2, 2]},
        TILES | {"tiles": [2]},
        TILES | {"resized_size": [1, 1]},
        TILES | VIDEO,
        SLICES | {"overview": [2, 4, 6]},
        SLICES | {"content_size": [256, 64]},
        VIDEO | {"timestamps": [0.0]},
        VIDEO | {"time_step": 1e8},
    ],
)
def test_a_layout_that_contradicts_itself_is_refused(stored):
    with pytest.raises(ValueError):  # noqa: PT011
        layout_from_json(PICTURE | stored)


def test_a_step_knows_the_seconds_of_its_frames(encoder):
    frames = encoder.preprocess(mtmd.Video([noise(64, 64)] * 3, fps=2)).layout.main
    assert frames.steps == [(0, 0.5), (1, 1)]

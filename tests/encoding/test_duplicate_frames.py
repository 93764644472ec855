"""Frames and tiles with identical pixels are encoded once."""

import pytest
import torch
from PIL import Image

import mtmd
from mtmd.models.vision.vit import Tower
from mtmd.preprocess.budget import Budget
from tests.support import noise, relative_error


@pytest.fixture
def encoded_frames(monkeypatch):
    """The frames that any tower has encoded."""
    frames, forward = [], Tower.forward

    def record_forward(tower, batch, *args):
        frames.extend(batch.frames)
        return forward(tower, batch, *args)

    monkeypatch.setattr(Tower, "forward", record_forward)
    return frames


def encode_frames_separately(encoder, media):
    frames = encoder.preprocess.open(media, Budget()).frames(encoder.device)
    return torch.cat([encoder.encode(frame.patches).values for frame in frames])


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_duplicate_video_frames_are_encoded_once(encoder, encoded_frames, is_preprocessed):
    """A temporal patch is two frames. The slides are large, so duplicates fall in different batches."""
    a, b, almost_a = noise(640, 480), noise(640, 480, seed=1), noise(640, 480)
    almost_a.putpixel((639, 479), tuple(value ^ 1 for value in a.getpixel((639, 479))))
    video = mtmd.Video([a, a, a, a, b, b, a, b, b, a, a, a, a, almost_a, b, b], fps=2)
    embedding = encoder.encode(encoder.preprocess(video) if is_preprocessed else video)
    assert embedding.grid.frames == 8
    assert len(encoded_frames) == 5
    assert relative_error(embedding, encode_frames_separately(encoder, video)) < 1e-5


def test_blank_tiles_are_encoded_once(tiny, encoded_frames):
    encoder = mtmd.load(tiny("smolvlm")[0], precision="float32")
    page = Image.new("RGB", (256, 256), "white")
    page.paste(noise(60, 60), (170, 20))
    for embedding in encoder.encode_many([page, page]):
        assert embedding.grid.frames == 5
    assert len(encoded_frames) == 2 * 3  # a blank tile, the non-blank tile and the overview
    assert relative_error(embedding, encode_frames_separately(encoder, page)) < 1e-5

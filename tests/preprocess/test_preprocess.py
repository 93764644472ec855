import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

import mtmd
from mtmd.preprocess import stretch
from mtmd.types import Size
from tests.support import CAT, WIDE, noise

SIDES = st.one_of(st.integers(1, 100), st.integers(1, 30_000))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ((451, 300), (448, 288)),
        ((208, 240), (192, 256)),  # halves go to even
        ((1, 1), (96, 96)),
        ((8000, 6000), (3328, 2496)),
        ((400_000, 40), (262_144, 32)),
    ],
)
def test_sizes(source, expected):
    assert stretch.smart_resize(Size(*source), 32, 8192, 8_388_608) == expected


@given(st.integers(100, 9000), st.integers(100, 9000), st.integers(100, 9000))
def test_sizes_equal_the_qwen_processors(width, height, most):
    expected = smart_resize(height, width, 32, 50 * 1024, most * 1024)
    assert stretch.smart_resize(Size(width, height), 32, 50 * 1024, most * 1024) == expected[::-1]


@given(SIDES, SIDES, st.integers(1, 3000), st.integers(1, 3000))
def test_any_picture_fits_any_budget_either_way_up(width, height, least, most):
    size = stretch.smart_resize(Size(width, height), 32, least * 1024, most * 1024)
    assert size.width % 32 == size.height % 32 == 0
    assert 1 <= size.width * size.height // 1024 <= most
    assert stretch.smart_resize(Size(height, width), 32, least * 1024, most * 1024) == size[::-1]


def test_pixels_equal_the_qwen_processors(encoder, tiny_folder):
    expected = Qwen2VLImageProcessorPil.from_pretrained(tiny_folder)(
        mtmd.read_image(WIDE), return_tensors="pt"
    )
    patches = encoder.preprocess(WIDE)
    assert list(patches.grid) == expected.image_grid_thw[0].tolist()
    first_frame = expected.pixel_values.view(-1, 3, 2, 256)[:, :, 0].flatten(1)
    torch.testing.assert_close(patches.pixels, first_frame)


def test_positions_orders_and_mask(encoder):
    patches = encoder.preprocess(noise(96, 64), min_tokens=1)
    assert patches.grid == (1, 4, 6)
    assert patches.positions[:6].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [0, 3]]
    assert patches.positions[12].tolist() == [2, 0]
    assert patches.column_order.tolist() == [4 * unit + i for unit in (0, 3, 1, 4, 2, 5) for i in range(4)]
    assert patches.column_order[patches.column_inverse].tolist() == list(range(24))
    assert patches.row_order.tolist() == patches.row_inverse.tolist() == list(range(24))
    assert patches.window_mask.shape == (64, 192)
    assert patches.window_mask[5].nonzero().flatten().tolist() == list(range(5, 5 + 129))


@pytest.mark.parametrize(
    ("budget", "tokens"),
    [
        ({}, 126),
        ({"max_tokens": 30}, 24),
        ({"min_tokens": 200}, 216),
        ({"min_tokens": 200, "max_tokens": 30}, 24),
        ({"max_tokens": 1}, 1),
    ],
)
def test_budget(encoder, budget, tokens):
    assert encoder.count_tokens(CAT, **budget) == len(encoder.encode(CAT, **budget)) == tokens


@pytest.mark.parametrize("budget", [{"max_tokens": 0}, {"min_tokens": -1}, {"max_tokens": "8"}])
def test_a_senseless_budget_is_refused(encoder, budget):
    with pytest.raises(mtmd.MediaError, match="whole number"):
        encoder.encode(CAT, **budget)


def test_bilinear_does_not_antialias(tiny_gguf):
    stripes = np.zeros((96, 96), np.uint8)
    stripes[:, 1::3] = 255
    overrides = {"resample": "bilinear", "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    assert (mtmd.load(tiny_gguf, overrides=overrides).preprocess(stripes, max_tokens=1).pixels == 1).all()


def test_a_worker_can_preprocess_without_the_weights(encoder):
    sent = pickle.dumps(encoder.preprocess)
    assert len(sent) < 2000
    patches = pickle.loads(pickle.dumps(pickle.loads(sent)(CAT)))
    assert torch.equal(encoder.encode(patches).values, encoder.encode(CAT).values)


def test_patches_suit_both_forms_of_their_model_and_no_other(encoder, tiny_folder):
    patches = encoder.preprocess(CAT)
    assert len(mtmd.load(tiny_folder).encode(patches)) == 126
    with pytest.raises(mtmd.MediaError, match="another model"):
        mtmd.load(tiny_folder, overrides={"image_mean": [0.5] * 3}).encode(patches)
    with pytest.raises(mtmd.MediaError, match=r"126 tokens.*100"):
        encoder.encode(patches, max_tokens=100)

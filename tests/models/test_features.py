"""Dense features, fused and trainable, against transformers."""

import shutil

import pytest
import torch
import transformers

import mtmd
from tests.support import CAT, DINOV2, WIDE, noise, relative_error
from tests.tools import oracle
from tests.tools.tiny_models import SEEING
from tests.tools.tiny_readers import READERS
from tests.tools.tiny_retrievers import RETRIEVERS

PUBLISHED_MODELS = [
    pytest.param(name, marks=[pytest.mark.slow, pytest.mark.hub])
    for name in (DINOV2, "google/vit-base-patch16-224")
]


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", [*(name for name in RETRIEVERS if name != "siglip2"), *PUBLISHED_MODELS])
@pytest.mark.parametrize("size", [(224, 224), (112, 336), (230, 115)])
def test_values_and_gradients_match_transformers(tiny, name, size):
    """The gradients are in float64: on noise, float32's rounding alone moves the real ViT's by 4e-4."""
    source = name if "/" in name else tiny(name)[0]
    full_model = transformers.AutoModel.from_pretrained(source, dtype=torch.float64)
    reference = getattr(full_model, "vision_model", full_model)
    model = mtmd.load_model(source, device="cpu", dtype=torch.float64)
    pixel_values = [
        random_tensor(1 if "/" in name else 2, 3, *size).double().requires_grad_() for _ in range(2)
    ]
    output = reference(pixel_values[0], output_hidden_states=True, interpolate_pos_encoding=True)
    rows, cols = (side // model.config.patch_size for side in size)
    expected, expected_layer = (
        state[:, -rows * cols :].unflatten(1, (rows, cols))
        for state in (output.last_hidden_state, output.hidden_states[1])
    )
    trainable = model.forward_features(pixel_values[1], layers=[0])
    for actual in (
        trainable,
        mtmd.load(source, precision="float32").forward_features(pixel_values[1], layers=[0]),
    ):
        assert relative_error(actual.patches.detach(), expected.detach()) < 1e-4
        assert relative_error(actual.layers[0].detach(), expected_layer.detach()) < 1e-4
        if name == "siglip":
            assert actual.cls is None
        else:
            assert relative_error(actual.cls.detach(), output.last_hidden_state[:, 0].detach()) < 1e-4

    for grid in (expected, trainable.patches):
        (grid * random_tensor(*grid.shape)).sum().backward()
    [convolution] = [module for module in reference.modules() if isinstance(module, torch.nn.Conv2d)]
    assert relative_error(pixel_values[1].grad, pixel_values[0].grad) < 1e-4
    assert relative_error(model.tower.stem.conv.weight.grad.squeeze(2), convolution.weight.grad) < 1e-4


@pytest.mark.parametrize("name", ["mimovl", *SEEING, *READERS, *RETRIEVERS])
def test_fused_and_trainable_features_match(source, name):
    encoder, model = mtmd.load(source(name), precision="float32"), mtmd.load_model(source(name), device="cpu")
    pixel_values, merge = (
        random_tensor(2, 3, 2 * encoder.config.unit, 3 * encoder.config.unit),
        encoder.config.merge_size,
    )
    actual, expected = (
        encoder.forward_features(pixel_values),
        model.requires_grad_(False).forward_features(pixel_values),
    )
    side = merge // 2 if name == "minicpm" else merge  # it merges patches inside its tower
    assert actual.patches.shape == (2, 2 * side, 3 * side, encoder.config.width)
    assert relative_error(actual.patches, expected.patches) < 1e-4
    frames, rows, cols = encoder.preprocess(WIDE).grid
    assert encoder.features(WIDE).patches.shape[:3] == (frames, rows * side // merge, cols * side // merge)


@pytest.mark.parametrize("name", ["qwen3vl", "mimovl"])
def test_patch_grid_follows_image_coordinates(source, name):
    model, image = mtmd.load_model(source(name), device="cpu").requires_grad_(False), noise(192, 128)
    patches = model.preprocess(image)
    output, (row, col) = model([patches], hidden_states=True), patches.positions.T
    features = mtmd.load(source(name), precision="float32").features(image, layers=torch.tensor([-1, 1]))
    assert relative_error(features.patches[0, row, col], output.last_hidden_state) < 1e-4
    assert relative_error(features.layers[1][0, row, col], output.hidden_states[1]) < 1e-4


def test_video_frames_and_image_tiles_are_the_first_axis(tiny):
    encoder, frames = mtmd.load(tiny("dinov2")[0]), [noise(60, 60, seed) for seed in range(3)]
    clip = encoder.features(mtmd.Video(frames))
    assert relative_error(clip.patches, torch.cat([encoder.features(f).patches for f in frames])) < 1e-5
    directory, model = tiny("smolvlm")
    encoder = mtmd.load(directory, precision="float32")
    with torch.no_grad():
        expected = oracle.tower_output(model, encoder.preprocess(CAT), encoder.config).last_hidden_state
    assert relative_error(encoder.features(CAT).patches.flatten(1, 2), expected) < 1e-4


@pytest.mark.parametrize("name", ["siglip", "siglip2", "clip"])
def test_standalone_vision_model_loads(tiny, tmp_path, name):
    directory, full_model = tiny(name)
    class_prefix = {"siglip": "Siglip", "siglip2": "Siglip2", "clip": "CLIP"}[name]
    getattr(transformers, f"{class_prefix}VisionModel").from_pretrained(directory).save_pretrained(tmp_path)
    full_model.processor.save_pretrained(tmp_path)
    assert mtmd.load(tmp_path).features(CAT).patches.equal(mtmd.load(directory).features(CAT).patches)
    with pytest.raises(mtmd.Error, match="a vision model alone"):
        mtmd.load_retriever(tmp_path).encode_text(["a cat"])


@pytest.mark.parametrize("name", ["dinov2", "vit"])
def test_classifier_tower_loads(tiny, tmp_path, name):
    directory = tiny(name)[0]
    transformers.AutoModelForImageClassification.from_pretrained(directory).save_pretrained(tmp_path)
    shutil.copy(directory / "preprocessor_config.json", tmp_path)
    assert mtmd.load(tmp_path).features(CAT).patches.equal(mtmd.load(directory).features(CAT).patches)


@pytest.mark.parametrize(
    ("pixel_values", "layers", "message"),
    [
        (random_tensor(3, 64, 64), None, r"\[batch, 3, height, width\]"),
        (random_tensor(1, 3, 64, 64).byte(), None, "normalised floats"),
        (random_tensor(1, 3, 64, 64).numpy(), None, "not ndarray"),
        (random_tensor(1, 3, 48, 64), None, "steps of 32"),
        (random_tensor(1, 3, 64, 64), [99], "no layer 99"),
    ],
)
def test_invalid_pixel_values_or_layers_are_rejected(encoder, pixel_values, layers, message):
    with pytest.raises(mtmd.MediaError, match=message):
        encoder.forward_features(pixel_values, layers=layers)

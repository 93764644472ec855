"""Compares each family's tower, image sizes and prompt with transformers, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

import mtmd
from mtmd.media.timeline import Timeline
from mtmd.models.families import VLM_FAMILIES
from mtmd.models.families.family import AudioFamily
from tests.support import (
    GOLDEN,
    ROCKET,
    TALL,
    WIDE,
    build_prompt_tokens,
    mean_cosine,
    needs,
    noise,
    relative_error,
)
from tests.tools import oracle
from tests.tools.converter import with_settings
from tests.tools.tiny_models import SEEING, TOKENS, as_original_internvl
from tests.tools.tiny_readers import READERS

RECORDED = json.loads((GOLDEN / "families.json").read_text())
RECORDED |= {"qwen35": RECORDED["qwen3vl"], "qwen4": RECORDED["qwen3vl"], "gemma4_small": RECORDED["gemma4"]}
RECORDED |= {"kimivl": json.loads(json.dumps(RECORDED["kimik25"]).replace("media_begin", "media_start"))}
VIDEO_PATH = GOLDEN / "cat-rocket.mp4"
QWEN = ["qwen2vl", "qwen25vl", "qwen3vl"]
WITH_VIDEO = [*QWEN, "glm4v", "glm_ocr", "gemma4", "gemma4_unified", "internvl", "minimax", "minicpm"]
VIDEO_PADS = {"glm4v": "<|image|>", "glm_ocr": "<|image|>", "gemma4": "<|video|>"}
VIDEO_PADS |= {"internvl": "<IMG_CONTEXT>", "minimax": "]<]video[>[", "gemma4_unified": "<|video|>"}


def render_prompt(chat, prompt, media, pad):
    entries = build_prompt_tokens(chat, prompt, media)
    tokens = [entry if isinstance(entry, int) else TOKENS.index("<|endoftext|>") for entry in entries]
    return chat._reply_generator.backend.tokenizer.detokenize(tokens).replace("<|endoftext|>", pad)


def compute_uint8_error(patches, config, recorded):
    actual = oracle.pixel_values(patches, config).flatten()[::1009]
    return (actual - torch.tensor(recorded)).abs() * 255 * max(config.image_std)


def test_every_family_has_a_tiny_model(source):
    vision_families = {name for name, family in VLM_FAMILIES.items() if not isinstance(family, AudioFamily)}
    assert vision_families == {
        mtmd.load(source(name)).config.family for name in [*SEEING, *READERS, "mimovl"]
    }


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize(
    ("checkpoint_format", "kernels"),
    [("safetensors", "auto"), ("safetensors", "reference"), ("gguf", "auto")],
)
def test_tower_matches_transformers(tiny, tmp_path, name, checkpoint_format, kernels):
    source, model = tiny(name)
    if checkpoint_format == "gguf":
        mtmd.load(source).save_gguf(source := tmp_path / "mmproj.gguf", type="f32")
    encoder = mtmd.load(source, precision="float32", kernels=kernels)
    smallest = (29, 1) if name == "mistral3" else (1, 1)  # transformers fails on a single token
    all_patches = [encoder.preprocess(noise(*size)) for size in [(451, 300), (60, 330), smallest]]
    for patches, embedding in zip(all_patches, encoder.encode_many(all_patches), strict=True):
        assert relative_error(embedding, oracle.embeddings(model, patches, encoder.config)) < 1e-4


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize(("precision", "cosine"), [("bfloat16", 0.9995), ("int8", 0.998)])
def test_lower_precisions_match_transformers(tiny, name, precision, cosine):
    directory, model = tiny(name)
    encoder = mtmd.load(directory, precision=precision)
    patches = encoder.preprocess(ROCKET)
    assert mean_cosine(encoder.encode(patches), oracle.embeddings(model, patches, encoder.config)) > cosine


@pytest.mark.parametrize("name", RECORDED)
def test_grid_pixels_and_prompt_match_processor(tiny, name):
    chat, recorded = mtmd.load_chat(tiny(name)[0], to_srgb=False), RECORDED[name]
    for size, grid in recorded["grids"]:
        assert list(chat.encoder.preprocess(noise(*size)).grid) == grid
    assert (
        compute_uint8_error(chat.encoder.preprocess(ROCKET), chat.encoder.config, recorded["rocket"]).max()
        < 2.2
    )
    pad = VLM_FAMILIES[chat.encoder.config.family].pad
    assert render_prompt(chat, "<__media__>or<__media__>", [WIDE, TALL], pad) == recorded["prompt"]


@pytest.mark.parametrize("name", QWEN)
def test_qwen_grid_matches_processor_for_random_sizes(tiny, name):
    encoder, processor = mtmd.load(tiny(name)[0]), Qwen2VLImageProcessorPil.from_pretrained(tiny(name)[0])
    for size in np.random.RandomState(0).randint(10, 1200, (40, 2)).tolist():
        image = Image.new("RGB", size)
        assert list(encoder.preprocess(image).grid) == processor(image).image_grid_thw[0].tolist()


@pytest.mark.filterwarnings("ignore:.*cannot enlarge")
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize("size", [(1, 1), (257, 27), (31, 639), (20000, 40), (1500, 1100)])
def test_extreme_sizes_respect_token_budget(tiny, name, size):
    encoder, image = mtmd.load(tiny(name)[0]), noise(*size)
    min_budget = 36 if "llava" in name else 17  # one square
    for budget in ({"max_tokens": min_budget}, {"min_tokens": 90, "max_tokens": 100}):
        assert len(encoder.encode(image, **budget)) == encoder.count_tokens(image, **budget)
        assert 1 <= encoder.count_tokens(image, **budget) <= budget["max_tokens"]


@pytest.mark.parametrize("name", WITH_VIDEO)
def test_frame_sampling_matches_processor(tiny, name):
    sampler = mtmd.load(tiny(name)[0]).config.preprocessing.video
    for frames, fps, expected_indices in RECORDED[name]["choices"]:
        timeline = Timeline(np.arange(frames) / fps, frames / fps)
        assert sampler.choose(timeline, sampler.fps, sampler.most_frames) == expected_indices


@needs("av")
@pytest.mark.parametrize("name", WITH_VIDEO)
def test_video_pixels_and_prompt_match_processor(tiny, name):
    (directory, model), recorded = tiny(name), RECORDED[name]
    chat = mtmd.load_chat(directory, precision="float32")
    patches, config = chat.encoder.preprocess(mtmd.Video(VIDEO_PATH)), chat.encoder.config
    assert list(patches.grid) == recorded["video grid"]
    assert compute_uint8_error(patches, config, recorded["video pixels"]).max() < 2.2
    question = "What is shown first, and what is shown last?"
    pad = VIDEO_PADS.get(name, "<|video_pad|>")
    assert render_prompt(chat, question, mtmd.Video(VIDEO_PATH), pad) == recorded["video prompt"]
    assert relative_error(chat.encoder.encode(patches), oracle.embeddings(model, patches, config)) < 1e-4


@pytest.mark.parametrize("name", ["mistral3", "pixtral", "internvl", "llava_next", "minicpm"])
def test_tiles_match_processor_for_random_sizes(tiny, name):
    (directory, model), encoder = tiny(name), mtmd.load(tiny(name)[0], precision="float32")
    processor_name, options = {
        "mistral3": ("Pixtral", {"patch_size": 28}),
        "pixtral": ("Pixtral", {}),
        "internvl": ("GotOcr2", {"crop_to_patches": True}),
        "llava_next": ("LlavaNext", {}),
        "minicpm": ("MiniCPMV4_6", {}),
    }[name]
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil").from_pretrained(directory)
    for size in [
        *np.random.RandomState(0).randint(10, 600, (25, 2)).tolist(),
        (900, 11),
        (11, 900),
        (112, 112),
    ]:
        patches = encoder.preprocess(image := mtmd.read_image(ROCKET).resize(size))
        expected = processor(image, return_tensors="pt", **options).pixel_values
        actual = oracle.pixel_values(patches, encoder.config)
        assert actual.shape[-4:] == expected.shape[-4:]
        assert (actual - expected).abs().mean() < 0.002
        if name == "llava_next":
            assert (
                relative_error(encoder.encode(patches), oracle.embeddings(model, patches, encoder.config))
                < 1e-4
            )


@pytest.mark.parametrize("name", ["internvl", "llava_next", "minicpm"])
def test_token_count_applies_orientation_metadata(tiny, tmp_path, name):
    encoder, image, exif = mtmd.load(tiny(name)[0]), noise(410, 300), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(path := tmp_path / "rotated.jpg", exif=exif)
    image.save(xmp_path := tmp_path / "xmp.jpg", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    for file in (path, xmp_path):
        assert encoder.count_tokens(file) == len(encoder.encode(file))
        assert encoder.count_tokens(file) == encoder.count_tokens(noise(300, 410))


def test_llava_next_token_boxes_survive_save_and_load(tiny, tmp_path):
    """A 168 x 112 image occupies 2 x 2 tiles, with two rows of padding above and two below."""
    mtmd.load(tiny("llava_next")[0]).encode(noise(168, 112)).save(path := tmp_path / "a.safetensors")
    embedding = mtmd.Embedding.load(path)
    assert len(embedding) == 36 + 8 * 13
    assert embedding.token_box(35) == pytest.approx((140, 112 * 5 / 6, 168, 112))
    assert embedding.token_box(36) == (0, 0, 14, 14)
    assert embedding.token_box(36 + 14) == (14, 14, 28, 28)
    assert embedding.token_box(-1) == (168, 98, 168, 112)


def test_minimax_attends_within_segments_of_four_steps(tiny):
    (directory, model), video = tiny("minimax"), mtmd.Video([noise(112, 56, seed) for seed in range(13)])
    encoder = mtmd.load(directory, precision="float32")
    expected = oracle.embeddings(model, patches := encoder.preprocess(video), encoder.config)
    assert patches.grid.frames == 7
    assert relative_error(encoder.encode(video), expected) < 1e-4
    assert relative_error(encoder.encode(patches), expected) < 1e-4
    unsegmented = mtmd.load(directory, precision="float32", overrides={"steps_together": 1})
    assert relative_error(unsegmented.encode(video), expected) > 0.1


def test_minicpm_4x_mode_omits_inner_merger(tiny, tmp_path):
    directory = with_settings(shutil.copytree(tiny("minicpm")[0], tmp_path / "a"), downsample_mode="4x")
    mtmd.load(directory).save_gguf(path := tmp_path / "mmproj.gguf", type="f32")
    encoder, model = (
        mtmd.load(path, precision="float32"),
        AutoModelForImageTextToText.from_pretrained(directory),
    )
    expected = oracle.embeddings(model, encoder.preprocess(WIDE), encoder.config)
    assert len(expected) > 3 * mtmd.load(tiny("minicpm")[0]).count_tokens(WIDE)
    assert relative_error(encoder.encode(WIDE), expected) < 1e-4


@pytest.mark.parametrize("name", ["llava_next", "minicpm"])
def test_version_2_embedding_layouts_load(tiny, name):
    stored = mtmd.Embedding.load(GOLDEN / f"embedding-v2-{name}.safetensors")
    actual = mtmd.load(tiny(name)[0], precision="float32").encode(TALL)
    assert stored.layout == actual.layout
    assert relative_error(stored, actual) < 1e-3
    assert stored.token_box(0)[:2] == (0, 0)
    right = 160 * 88.5 / 93 if name == "llava_next" else 160  # llava_next drops a mostly padded column
    assert stored.token_box(-1)[2:] == pytest.approx((right, 288))


def test_internvl_original_tensor_names_give_equal_embeddings(tiny, tmp_path):
    original = as_original_internvl(tiny("internvl")[0], tmp_path / "original")
    assert mtmd.load(original).encode(TALL).values.equal(mtmd.load(tiny("internvl")[0]).encode(TALL).values)


def test_kimi_rejects_video(tiny):
    with pytest.raises(mtmd.MediaError, match="takes no video"):
        mtmd.load(tiny("kimivl")[0]).encode(mtmd.Video([WIDE, WIDE]))


@pytest.mark.parametrize("name", [name for name in SEEING if name != "gemma4_unified"])  # it has no MLP
def test_unsupported_activation_is_rejected(tiny, tmp_path, name):
    directory = shutil.copytree(tiny(name)[0], tmp_path / "changed")
    config = json.loads((directory / "config.json").read_text())
    config["vision_config"] |= {"hidden_act": "relu", "hidden_activation": "relu"}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(mtmd.CheckpointError, match=r"hidden_act\w* is 'relu'"):
        mtmd.load(directory)

"""Compares tiny random dots.ocr and DeepSeek-OCR models with llama.cpp, and transformers if it has them."""

import copy

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import mtmd
from tests.support import ROCKET, TALL, build_prompt_tokens, mean_cosine, needs, noise, relative_error
from tests.tools import converter, oracle
from tests.tools.tiny_readers import READERS, in_makers_layout

SMALL, LARGE = (451, 300), (1500, 800)
# llama.cpp interpolates a tile's position embeddings differently, so DeepSeek's image is untiled.
UNRESIZED = {"dots": (308, 168), "deepseek_ocr": (1024, 1024), "deepseek_ocr2": (1024, 1024)}


def load_photo(size):
    return mtmd.read_image(ROCKET).resize(size)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_deepseek_ocr2_pixels_and_embeddings_match_transformers(tiny, size):
    (directory, model), image = tiny("deepseek_ocr2"), load_photo(size)
    encoder = mtmd.load(directory, precision="float32")
    patches = encoder.preprocess(image)
    reference = transformers.DeepseekOcr2ImageProcessorPil.from_pretrained(directory)(
        image, return_tensors="pt"
    )
    actual = oracle.tower_inputs([patches], encoder.config)
    assert actual["num_local_patches"] == list(reference.num_local_patches)
    for name in ("pixel_values", "pixel_values_local")[: 1 + (size == LARGE)]:
        assert (actual[name] - reference[name]).abs().mean() < 0.002
    expected = oracle.embeddings(model, patches, encoder.config)
    assert relative_error(encoder.encode(image), expected) < 1e-4
    assert mean_cosine(mtmd.load(directory, precision="int8").encode(image), expected) > 0.998


@torch.no_grad()
def test_deepseek_ocr_matches_sam_and_clip_with_row_separators(tiny):
    directory, (ocr2_model, clip) = tiny("deepseek_ocr")
    encoder, stored = mtmd.load(directory, precision="float32"), load_file(directory / "model.safetensors")
    image = load_photo((1280, 640))
    tiles = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    grids = ocr2_model.model.vision_tower.sam_encoder(torch.cat(tiles.chunk(2, dim=3))).last_hidden_state
    vectors, table = grids.flatten(2).mT, clip.embeddings.position_embedding.weight
    resized = functional.interpolate(table[1:].T.view(1, -1, 16, 16), 10, mode="bicubic", antialias=True)
    class_token = (clip.embeddings.class_embedding + table[0]).expand(2, 1, -1)
    clip_output = clip.encoder(
        clip.pre_layrnorm(torch.cat([class_token, vectors + resized.flatten(2).mT], dim=1))
    )
    weights = (stored[f"model.projector.layers.{name}"] for name in ("weight", "bias"))
    tokens = functional.linear(torch.cat([clip_output.last_hidden_state[:, 1:], vectors], dim=2), *weights)
    expected = torch.cat([*tokens.unflatten(1, (10, 10)), stored["model.image_newline"].expand(10, 1, -1)], 1)
    actual = encoder.encode(image)
    assert len(actual) == 10 * 21 + 16 * 17 + 1
    assert relative_error(actual.values[:210], expected.flatten(0, 1)) < 1e-4
    assert actual.token_box(21 + 11) == pytest.approx((704, 64, 768, 128))


@needs("llama_cpp")
@pytest.mark.parametrize("tensor_type", ["f32", "q8_0"])
@pytest.mark.parametrize("name", READERS)
def test_export_matches_in_llama_cpp(tiny, tmp_path, name, tensor_type):
    from tests.tools.llamacpp import LlamaCppEncoder

    encoder, image = mtmd.load(tiny(name)[0], precision="float32"), load_photo(UNRESIZED[name])
    encoder.save_gguf(path := tmp_path / "mmproj.gguf", type=tensor_type)
    assert mtmd.load(path).config.rounded() == encoder.config.rounded()
    with LlamaCppEncoder(path) as llama_cpp:
        reference, actual = llama_cpp.encode(image), encoder.encode(image).values
    assert reference.shape == actual.shape
    reference, actual = reference[-257:], actual[-257:]
    assert (
        relative_error(reference, actual) < 2e-3
        if tensor_type == "f32"
        else mean_cosine(reference, actual) > 0.999
    )


@pytest.mark.slow
@pytest.mark.hub
def test_llama_cpp_converter_writes_same_tensors(tiny, tmp_path):
    sources = {name: tiny(name)[0] for name in READERS}
    sources["deepseek_ocr2"] = in_makers_layout(
        sources["deepseek_ocr2"],
        tmp_path / "second",
        "DeepseekOCR2ForCausalLM",
        {"qwen2-0-5b": {"dim": 56}},
        layers=4,  # the converter also uses this as the length of SAM's neck
    )
    converter.convert(
        [(source, tmp_path / f"mmproj-{name}.gguf") for name, source in sources.items()], tmp_path
    )
    for name, source in sources.items():
        encoder, path = mtmd.load(source, precision="float32"), tmp_path / f"mmproj-{name}.gguf"
        assert encoder.config.family == name
        assert relative_error(mtmd.load(path, precision="float32").encode(TALL), encoder.encode(TALL)) < 1e-5
        encoder.save_gguf(tmp_path / "ours.gguf", type="f32")
        actual, reference = (
            {t.name for t in gguf.GGUFReader(f).tensors} for f in (tmp_path / "ours.gguf", path)
        )
        assert actual == reference - ({"v.patch_embd.weight"} if name == "deepseek_ocr" else set())


@pytest.mark.parametrize("name", READERS)
def test_trained_weights_survive_both_formats(tiny, tmp_path, name):
    model = mtmd.load_model(tiny(name)[0], device="cpu")
    items, optimizer = [model.preprocess(TALL)], torch.optim.Adam(model.parameters(), lr=1e-3)
    model(items).embeddings[0].square().mean().backward()
    optimizer.step()
    expected = model.requires_grad_(False)(items).embeddings[0]
    assert relative_error(mtmd.load(tiny(name)[0], precision="float32").encode(TALL), expected) > 0.01
    model.save(tmp_path / "mmproj.gguf")
    mtmd.load_model(tmp_path / "mmproj.gguf").save(tmp_path / "safetensors")
    assert (
        relative_error(mtmd.load(tmp_path / "safetensors", precision="float32").encode(TALL), expected) < 1e-4
    )


def test_deepseek_ocr2_gradients_match_transformers(tiny):
    model, reference = mtmd.load_model(tiny("deepseek_ocr2")[0]), copy.deepcopy(tiny("deepseek_ocr2")[1])
    patches = model.preprocess(TALL)
    for vectors in (model([patches]).embeddings[0], oracle.features(reference, patches, model.config)):
        vectors.sin().sum().backward()
    sam = reference.model.vision_tower.sam_encoder
    pairs = [
        (model.tower.stem.positions, sam.pos_embed),
        (model.projector.separator, reference.model.view_separator),
    ]
    pairs += [
        (a.attn.offsets.rows, b.attn.rel_pos_h) for a, b in zip(model.tower.blocks, sam.layers, strict=True)
    ]
    for actual, expected in pairs:
        assert relative_error(actual.grad.flatten(), expected.grad.flatten()) < 1e-4


@pytest.fixture(scope="module")
def converted_texts(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")
    jobs = [(tiny(name)[0], directory / f"{name}.gguf") for name in ("dots", "deepseek_ocr")]
    converter.convert(jobs, directory, "--tiny-vocab --outtype f32")
    return directory


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "transformers") for name in READERS),
        ("dots", "native"),
        *(pytest.param(name, "llama.cpp", marks=[needs("llama_cpp"), pytest.mark.hub]) for name in READERS),
    ],
)
def test_greedy_reply_matches_transformers(tiny, request, name, backend):
    (directory, model), options = tiny(name), {"text_backend": backend, "precision": "float32"}
    if backend == "llama.cpp":
        options |= {
            "mmproj": directory,
            "flash_attention": False,
            "cache_type_k": "f32",
            "cache_type_v": "f32",
        }
        directory = request.getfixturevalue("converted_texts") / f"{name.removesuffix('2')}.gguf"
    chat, model = mtmd.load_chat(directory, **options), model[0] if name == "deepseek_ocr" else model
    embedding, table = chat.encoder.encode(TALL), model.get_input_embeddings().weight.detach()
    entries = build_prompt_tokens(chat, "Read it.", [embedding])
    vectors = torch.stack([table[e] if isinstance(e, int) else embedding.values[e.offset] for e in entries])
    expected, expected_logits = oracle.greedy(model, 8, inputs_embeds=vectors[None])
    _, tokens, logits = oracle.our_greedy(chat, 8, "Read it.", embedding)
    assert tokens == expected
    assert relative_error(logits, expected_logits) < 2e-3


@pytest.mark.parametrize("name", ["deepseek_ocr", "deepseek_ocr2", "hunyuan", "lfm2"])
@pytest.mark.parametrize("size", [(1, 1), (900, 400)])
def test_marker_and_overview_layouts_are_saved_and_plotted(shell, tiny, tmp_path, name, size):
    embedding = mtmd.load(tiny(name)[0]).encode(image := noise(*size))
    embedding.save(path := tmp_path / "a.safetensors")
    assert mtmd.Embedding.load(path).layout == embedding.layout
    boxes = torch.tensor([embedding.token_box(token) for token in range(len(embedding))])
    assert boxes.amin(0)[:2].tolist() == [0, 0]
    assert boxes.amax(0)[2:].tolist() == pytest.approx(size)
    image.save(file := tmp_path / "a.png")
    assert shell("mtmd", "inspect", tiny(name)[0], file, "--plot", tmp_path / "plot.png")[0] == 0


def test_deepseek_ocr2_supports_accelerate_and_precomputed_embeddings(tiny):
    (directory, original), image = tiny("deepseek_ocr2"), load_photo(LARGE)
    encoder = mtmd.load(directory, precision="float32")
    patches, embedding = encoder.preprocess(image), encoder.encode(image)
    inputs = oracle.model_inputs(original, encoder.config, [patches], [70, *[None] * len(embedding), 80])
    accelerated, ids = mtmd.accelerate(copy.deepcopy(original), precision="float32"), inputs["input_ids"]
    precomputed = {"input_ids": ids, **mtmd.to_transformers(embedding, model=original, input_ids=ids)}
    expected = oracle.greedy(original, 3, **inputs)[1]
    assert relative_error(oracle.greedy(accelerated, 3, **inputs)[1], expected) < 1e-4
    assert relative_error(oracle.greedy(original, 3, **precomputed)[1], expected) < 1e-4

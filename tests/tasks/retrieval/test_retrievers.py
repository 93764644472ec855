"""Each retriever's vectors against transformers'."""

import copy
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load, save_file
from torch.nn import functional
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import mtmd
from mtmd.models.families import FAMILIES, VLM_FAMILIES
from tests.support import CAT, DINOV2, GOLDEN, ROCKET, SIGLIP2, TALL, WIDE, needs, noise, relative_error
from tests.tools import oracle
from tests.tools.media import camera_photo
from tests.tools.tiny_models import editing
from tests.tools.tiny_retrievers import LENGTH, RETRIEVERS, Oracle

IMAGES = [noise(451, 300), noise(60, 330), noise(1, 7), mtmd.read_image(ROCKET)]
SENTENCES = ["a cat", "a rocket on a pad", "é"]
WITH_TEXT = ["siglip", "siglip2", "clip"]
LIMITS = "min_pixels", "max_pixels", "video_max_pixels"


def compute_min_cosine(actual, expected):
    return functional.cosine_similarity(actual, expected).min()


def test_every_family_has_a_tiny_model():
    assert set(FAMILIES) - set(VLM_FAMILIES) <= set(RETRIEVERS)


@pytest.mark.parametrize("name", RETRIEVERS)
def test_image_embeddings_match_transformers(tiny, name):
    directory, reference = tiny(name)
    expected = reference.of_pictures(IMAGES)
    for kernels in ("auto", "reference"):
        actual = mtmd.load_retriever(directory, precision="float32", kernels=kernels).encode_media(IMAGES)
        assert relative_error(actual, expected) < 1e-4
    for precision, cosine in (("auto", 0.9999), ("int8", 0.998)):
        actual = mtmd.load_retriever(directory, precision=precision).encode_media(IMAGES)
        assert compute_min_cosine(actual, expected) > cosine


@pytest.mark.parametrize("name", WITH_TEXT)
def test_text_embeddings_match_transformers_in_lower_case(tiny, name):
    directory, reference = tiny(name)
    actual = mtmd.load_retriever(directory).encode_text(text.upper() for text in SENTENCES)
    assert relative_error(actual, reference.of_texts(SENTENCES)) < 1e-4


@pytest.mark.parametrize("name", WITH_TEXT)
def test_text_tower_defaults_match_transformers(name):
    reference, defaults = transformers.AutoConfig.for_model(name).text_config, FAMILIES[name].text.defaults
    assert defaults == {key: getattr(reference, key) for key in defaults}


def test_half_precision_text_tower_runs_in_float32(tiny, tmp_path):
    source, reference = tiny("clip")
    half_precision = reference._replace(model=copy.deepcopy(reference.model).half())
    half_precision.model.save_pretrained(directory := shutil.copytree(source, tmp_path / "half"))
    half_precision.model.float()
    assert (
        relative_error(
            mtmd.load_retriever(directory).encode_text(SENTENCES), half_precision.of_texts(SENTENCES)
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"hidden_act": "relu"}, {}, "hidden_act 'relu' is not supported"),
        ({"layer_norm_eps": "small"}, {}, "layer_norm_eps must be"),
        ({"num_attention_heads": 7}, {}, "not a multiple of its 7 heads"),
        ({"num_hidden_layers": 1}, {}, r"layers\.1\..* is not used"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers must be from 1 to 1024"),
        ({"num_hidden_layers": 100}, {}, "layer_norm1.weight is missing"),
        ({"intermediate_size": 5}, {}, r"fc1.weight is .* need \[5, "),
        ({}, {"head.bias": lambda _: None}, "text_model.head.bias is missing"),
        ({}, {"head.bias": lambda tensor: tensor.char()}, "head.bias is I8"),
        ({}, {"head.bias": lambda tensor: tensor * torch.nan}, "NaN"),
        ({}, {"embeddings.token_embedding.weight": lambda tensor: tensor[:9]}, "more tokens than"),
    ],
)
def test_damaged_text_tower_is_rejected(tiny, tmp_path, settings, tensors, cause):
    directory = shutil.copytree(tiny("siglip")[0], tmp_path / "damaged")
    with editing(directory) as config:
        config["text_config"] |= settings
    stored = load((directory / "model.safetensors").read_bytes())
    stored |= {f"text_model.{name}": change(stored[f"text_model.{name}"]) for name, change in tensors.items()}
    save_file({k: v for k, v in stored.items() if v is not None}, directory / "model.safetensors")
    with pytest.raises(mtmd.CheckpointError, match=cause):
        mtmd.load_retriever(directory).encode_text(SENTENCES)


def test_siglip_1_loads_sentencepiece_tokenizer(tiny, tmp_path):
    source, reference = tiny("siglip")
    directory = shutil.copytree(source, tmp_path / "tuned", ignore=shutil.ignore_patterns("tokenizer*"))
    texts = ["A cat, on  a pad!", "a rocket's pad"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat on a pad", "rockets"]),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=24,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    tokenizer = transformers.SiglipTokenizer(str(tmp_path / "pieces.model"))
    tokenizer.save_pretrained(directory)
    expected = reference._replace(tokenizer=tokenizer).of_texts(texts)
    assert relative_error(mtmd.load_retriever(directory).encode_text(texts), expected) < 1e-4


def test_long_text_is_truncated_with_warning_and_special_tokens_are_literal(tiny):
    directory, reference = tiny("clip")
    retriever = mtmd.load_retriever(directory)
    with pytest.warns(UserWarning, match=f"only the first {LENGTH} tokens"):
        truncated = retriever.encode_text(["x" * 99])
    assert relative_error(truncated, reference.of_texts(["x" * (LENGTH - 1)])) < 1e-4
    assert relative_error(*retriever.encode_text(["a<|im_end|>b", "a<|im_end|>c"])) > 0.01


@pytest.mark.parametrize("name", RETRIEVERS)
def test_trained_module_saves_a_checkpoint_that_transformers_loads(tiny, tmp_path, name):
    directory, reference = tiny(name)
    model = mtmd.load_model(directory)
    vectors = torch.cat(model([model.preprocess(image) for image in IMAGES]).embeddings)
    assert relative_error(functional.normalize(vectors.detach()), reference.of_pictures(IMAGES)) < 1e-4
    vectors[:, 0].sum().backward()
    torch.optim.SGD(model.parameters(), 0.003).step()
    model.save(tmp_path / "tuned", with_text=reference.tokenizer is not None)

    tuned = reference._replace(model=copy.deepcopy(reference.model))
    loaded, report = type(reference.model).from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not report["unexpected_keys"]
    tuned.model.load_state_dict(loaded.state_dict())
    actual = mtmd.load_retriever(tmp_path / "tuned", precision="float32").encode_media(IMAGES)
    assert relative_error(actual, tuned.of_pictures(IMAGES)) < 1e-4
    assert relative_error(actual, reference.of_pictures(IMAGES)) > 0.01


@pytest.mark.parametrize("name", ["vit", "dinov3"])
def test_accelerate_rejects_unsupported_tower(tiny, name):
    with pytest.raises(mtmd.CheckpointError, match=f"cannot replace {name}'s tower"):
        mtmd.accelerate(tiny(name)[1].model)


@pytest.mark.parametrize("name", [name for name in RETRIEVERS if not name.startswith(("vit", "dinov3"))])
def test_accelerate(tiny, name):
    reference = tiny(name)[1]
    accelerated = reference._replace(
        model=mtmd.accelerate(copy.deepcopy(reference.model), precision="float32")
    )
    assert "mtmd's" in repr(accelerated.model)
    assert relative_error(accelerated.of_pictures(IMAGES), reference.of_pictures(IMAGES)) < 1e-4


def test_video_embedding_is_the_mean_of_its_frames(tiny):
    directory, frames = tiny("siglip")[0], [noise(64, 48, seed) for seed in range(3)]
    encoder = mtmd.load(directory, precision="float32")
    mean = torch.cat([encoder.encode(frame).values for frame in frames]).mean(0, keepdim=True)
    actual = mtmd.load_retriever(directory, precision="float32").encode_media([mtmd.Video(frames, fps=1)])
    assert relative_error(actual, functional.normalize(mean)) < 1e-5


def test_unsupported_operations_are_rejected(tiny, tiny_gguf, tmp_path):
    siglip, retriever = tiny("siglip")[0], mtmd.load_retriever(tiny("dinov2")[0])
    for call, cause in (
        (lambda: retriever.encode_text(["a cat"]), "has no text tower"),
        (lambda: retriever.encode_text("a cat"), "takes a list"),
        (lambda: retriever.encode_media(CAT), "takes a list"),
        (lambda: mtmd.load_retriever(siglip).encode_text([b"a cat"]), "text 1 is a bytes"),
        (lambda: mtmd.load_retriever(tiny_gguf), "is not a retriever"),
        (lambda: mtmd.load_chat(tiny("qwen3vl")[0], mmproj=siglip), "is for search"),
        (lambda: mtmd.load(siglip).save_gguf(tmp_path / "x.gguf"), "siglip"),
    ):
        with pytest.raises(mtmd.Error, match=cause):
            call()
    assert retriever.encode_media([]).shape == (0, retriever.width)


@pytest.mark.parametrize("media", [None, WIDE, TALL, pytest.param("video", marks=needs("av"))])
@torch.inference_mode()
def test_qwen_embedding_is_the_last_hidden_state(tiny, media):
    directory, (model, tokenizer) = tiny("qwen3vl_embedding")
    retriever = mtmd.load_retriever(directory, precision="float32")
    messages = [
        {"role": "system", "content": "Represent the user's input."},
        {"role": "user", "content": "<__media__>" if media else "A Cat"},
    ]
    if media is None:
        actual = retriever.encode_text(["A Cat"])
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = {"input_ids": tokenizer(text, return_tensors="pt").input_ids}
    else:
        clip = GOLDEN / "cat-rocket.mp4"
        actual = retriever.encode_media([mtmd.Video(clip) if media == "video" else media])
        limits = {name: getattr(retriever._model.lazy_model.config, name) for name in LIMITS}
        item = mtmd.Video(clip, fps=1) if media == "video" else media
        inputs = oracle.inputs(model, mtmd.load_chat(directory, overrides=limits), messages, [item])
        inputs["input_ids"] = functional.pad(inputs["input_ids"], (0, 1), value=tokenizer.pad_token_id)
        inputs["mm_token_type_ids"] = functional.pad(inputs["mm_token_type_ids"], (0, 1))
    assert inputs["input_ids"][0, -1] == tokenizer.pad_token_id
    assert relative_error(actual, functional.normalize(model.model(**inputs).last_hidden_state[:, -1])) < 1e-4


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", [SIGLIP2, DINOV2])
def test_published_weights(name):
    reference = Oracle(transformers.AutoModel.from_pretrained(name), AutoImageProcessor.from_pretrained(name))
    images = [mtmd.read_image(path) for path in (CAT, ROCKET, TALL)]
    expected, exact = reference.of_pictures(images), mtmd.load_retriever(name, precision="float32")
    assert relative_error(exact.encode_media(images), expected) < 1e-4
    default = mtmd.load_retriever(name)
    assert compute_min_cosine(default.encode_media(images), expected) > 0.9999
    assert (
        compute_min_cosine(mtmd.load_retriever(name, precision="int8").encode_media(images), expected) > 0.998
    )

    encoder = exact._model.pipeline.preprocessor
    side = exact._model.lazy_model.config.patch_size
    for image in images:
        pixels = reference.processor(images=image, return_tensors="pt").pixel_values
        assert torch.allclose(
            encoder(image).pixels, functional.unfold(pixels, side, stride=side)[0].T, atol=1e-5
        )

    photos = [camera_photo(image) for image in images[:2]]
    downscaled, full_size = (
        default.encode_media(photos),
        reference.of_pictures(list(map(mtmd.read_image, photos))),
    )
    assert compute_min_cosine(downscaled, full_size) > 0.999
    assert not torch.equal(downscaled, default.encode_media(map(mtmd.read_image, photos)))

    if name == SIGLIP2:
        reference = reference._replace(tokenizer=transformers.AutoTokenizer.from_pretrained(name))
        sentences = ["a cat", "a rocket on a launch pad", "eine katze,  ganz nah!", " 12 🐈\t猫 "]
        actual = exact.encode_text(text.title() for text in sentences)
        assert relative_error(actual, reference.of_texts(sentences)) < 1e-4
        assert (actual @ expected[:2].T).argmax(1).tolist()[:3] == [0, 1, 0]

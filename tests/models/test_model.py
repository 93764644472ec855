"""`mtmd.load_model`: values and gradients against the runner, transformers and finite differences."""

import copy
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.func import functional_call

import mtmd
from mtmd.layers.attention import attention
from tests.kernels.test_kernels import ATTENTION_CASES, REFERENCE, build_metadata
from tests.support import GOLDEN, TALL, WIDE, mean_cosine, noise, relative_error
from tests.tools import make_mimovl, oracle
from tests.tools.tiny_models import SEEING, WITHOUT_VIDEO

IMAGES = [noise(451, 300), noise(60, 330, 1), noise(1, 1, 2)]


def compute_weighted_sum(embeddings):
    generator = torch.Generator().manual_seed(0)
    return sum((rows * torch.randn(rows.shape, generator=generator)).sum() for rows in embeddings)


def count_saved_bytes(run):
    """Count the memory that autograd holds for the backward pass."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("name", ["mimovl", *SEEING])
def test_model_matches_encoder(source, name):
    model, encoder = mtmd.load_model(source(name)), mtmd.load(source(name), precision="float32")
    clip = [] if name in WITHOUT_VIDEO else [mtmd.Video([noise(160, 96, seed) for seed in range(3)])]
    items = [model.preprocess(media) for media in IMAGES + clip]
    assert model.config == encoder.config
    for actual, expected in zip(model(items).embeddings, encoder.encode_many(items), strict=True):
        assert relative_error(actual.detach().cpu(), expected) < 1e-4


def test_mimovl_model_matches_llama_cpp(tiny_gguf):
    model = mtmd.load_model(tiny_gguf, device="cpu").requires_grad_(False)
    for image, actual in zip(
        (WIDE, TALL), model(map(model.preprocess, (WIDE, TALL))).embeddings, strict=True
    ):
        assert relative_error(actual, np.load(GOLDEN / f"{image.stem}.npy")) < 1e-3


@pytest.mark.parametrize("name", SEEING)
def test_gradients_equal_transformers(tiny, tmp_path, name):
    """transformers' gradients are saved in place of its weights, so that they load under our names."""
    model, reference = mtmd.load_model(tiny(name)[0], device="cpu"), copy.deepcopy(tiny(name)[1])
    # Among many values, one lies within rounding of a clamp's bound, where the gradient jumps.
    budget = 3 if model.config.clamps else None
    items = [model.preprocess(image, max_tokens=budget) for image in IMAGES[:2]]
    compute_weighted_sum(model(items).embeddings).backward()
    compute_weighted_sum(oracle.features(reference, item, model.config) for item in items).backward()

    for parameter in reference.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    reference.save_pretrained(tmp_path)
    shutil.copy(tiny(name)[0] / "preprocessor_config.json", tmp_path)
    expected = mtmd.load_model(tmp_path, device="cpu").state_dict()
    for key, parameter in model.named_parameters():
        stored_offset = (name, key) == ("gemma3", "projector.norm.weight")
        if parameter.requires_grad:
            assert relative_error(parameter.grad + stored_offset, expected[key]) < 1e-4, key


def test_mimovl_gradients_pass_gradcheck(tmp_path):
    size = make_mimovl.SIZES["tiny"] | {"modes": [0, 1, -1], "window": 9, "head_dim": 8}
    make_mimovl.write(tmp_path / "a.gguf", size=size)
    model = mtmd.load_model(tmp_path / "a.gguf", device="cpu", dtype=torch.float64)
    patches, weights = model.preprocess(noise(224, 96)), dict(model.named_parameters())
    sinks = [name for name in weights if name.endswith("sinks")]
    assert len(sinks) == 2

    def run(names, pixels, *values):
        parameters = dict(zip(names, values, strict=True))
        return functional_call(model, parameters, ([replace(patches, pixels=pixels)],)).embeddings[0]

    pixels = patches.pixels.double()
    torch.manual_seed(0)
    inputs = pixels.clone().requires_grad_(), *weights.values()
    assert torch.autograd.gradcheck(lambda *x: run(weights, *x), inputs, atol=1e-9, fast_mode=True)
    assert torch.autograd.gradcheck(lambda *x: run(sinks, pixels, *x)[::5, :3], [weights[n] for n in sinks])
    compute_weighted_sum(model([patches]).embeddings).backward()
    assert all(parameter.grad.abs().max() > 1e-6 for parameter in weights.values())


@given(case=ATTENTION_CASES)
def test_attention_equals_the_dense_reference(case):
    torch.manual_seed(case["seed"])
    heads, count, has_sinks = case["heads"], sum(case["lengths"]), None not in (case["sink"], case["radius"])
    qkv = torch.randn(count, heads.num_heads + 2 * heads.num_kv_heads, heads.head_size)
    sinks = case["sink"] + torch.randn(heads.num_heads) if has_sinks else None
    metadata = build_metadata(case["lengths"], case["radius"], case["shuffled"], "cpu")
    actual = attention(
        *qkv.split([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1), metadata, sinks
    ).flatten(1)
    expected = REFERENCE.attend(qkv.flatten(1), heads, metadata, None, sinks, torch.empty_like(actual))
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("radius", [64, None])
def test_attention_memory_is_linear_in_length(radius):
    def measure_memory(count):
        q, k, v, sinks = (torch.randn(s, requires_grad=True) for s in [*[(count, 2, 8)] * 3, (2,)])
        return count_saved_bytes(
            lambda: attention(q, k, v, build_metadata([count], radius, True, "cpu"), sinks)
        )

    assert measure_memory(4096) < 4.2 * measure_memory(1024)


def test_gradient_checkpointing_saves_memory_and_preserves_gradients(tiny_gguf):
    model, results = mtmd.load_model(tiny_gguf, device="cpu"), []
    items = [model.preprocess(IMAGES[0])]
    for model.gradient_checkpointing in (False, True):
        gradients = torch.autograd.grad(
            compute_weighted_sum(model(items).embeddings), list(model.parameters())
        )
        results.append((count_saved_bytes(lambda: model(items)), gradients))
    (plain_bytes, plain), (checkpointed_bytes, checkpointed) = results
    assert checkpointed_bytes < plain_bytes / 5
    torch.testing.assert_close(checkpointed, plain)


@pytest.mark.parametrize("name", ["qwen3vl", "smolvlm"])
def test_hidden_states_equal_transformers(tiny, name):
    model = mtmd.load_model(tiny(name)[0], device="cpu").requires_grad_(False)
    patches = model.preprocess(IMAGES[0])
    actual = model([patches], hidden_states=True)
    with torch.no_grad():
        reference = oracle.tower_output(tiny(name)[1], patches, model.config, output_hidden_states=True)
    rows, cols = patches.positions.unbind(1)
    frames = torch.arange(len(rows)) // (patches.grid.rows * patches.grid.cols)

    def to_patch_order(x):
        return x[frames, rows * patches.grid.cols + cols] if name == "smolvlm" else x

    assert model([patches]).hidden_states is None
    expected = reference.last_hidden_state, *reference.hidden_states[1:]
    states = actual.last_hidden_state, *actual.hidden_states
    for state, expected_state in zip(states, expected, strict=True):
        assert relative_error(state, to_patch_order(expected_state)) < 1e-4


def test_forward_hooks_fire_on_every_module(tiny):
    model, called = mtmd.load_model(tiny("qwen3vl")[0]), set()
    layers = {module for module in model.modules() if not isinstance(module, torch.nn.ModuleList)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    model([model.preprocess(TALL)])
    assert called == layers


@pytest.mark.parametrize("name", ["mimovl", "qwen3vl", "kimik25"])
def test_bfloat16_and_autocast_train(source, name):
    float32_model, bfloat16_model = (
        mtmd.load_model(source(name), device="cpu", dtype=t) for t in (torch.float, torch.bfloat16)
    )
    items = [float32_model.preprocess(TALL)]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = float32_model(items)
    for model, output in ((float32_model, mixed), (bfloat16_model, bfloat16_model(items))):
        assert (
            mean_cosine(output.embeddings[0].detach().float(), float32_model(items).embeddings[0].detach())
            > 0.999
        )
        compute_weighted_sum(output.embeddings).backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_model_is_picklable(tiny_folder):
    model = mtmd.load_model(tiny_folder)
    restored = pickle.loads(pickle.dumps(model))
    expected = model([model.preprocess(TALL)]).embeddings[0]
    assert restored([restored.preprocess(TALL)]).embeddings[0].equal(expected)


def test_invalid_input_is_rejected(tiny_gguf, tiny):
    model = mtmd.load_model(tiny_gguf)
    for invalid in ([], [TALL], model.preprocess(TALL), None):
        with pytest.raises(mtmd.MediaError, match="list of at least one Patches"):
            model(invalid)
    with pytest.raises(mtmd.MediaError, match="another model"):
        model([mtmd.load(tiny("qwen3vl")[0]).preprocess(TALL)])
    for options in ({"dtype": torch.int8}, {"dtype": "float32"}, {"device": "abacus"}):
        with pytest.raises(mtmd.CheckpointError, match=min(options)):
            mtmd.load_model(tiny_gguf, **options)
    with pytest.raises(mtmd.CheckpointError, match="this family does not have"):
        mtmd.load_model(tiny_gguf, overrides={"qk_norm": True})

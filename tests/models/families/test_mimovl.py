"""Compares MiMoVL with llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from einops import repeat

import mtmd
from mtmd.kernels import reference
from mtmd.kernels.selection import select_instruction_set
from mtmd.layers.vision_rope import Rope2d
from mtmd.preprocess import geometry
from tests.support import CAT, GOLDEN, TALL, WIDE, mean_cosine, needs, noise, relative_error, rewrite_gguf
from tests.tools import make_mimovl

TOLERANCE = 1e-3
TINY = make_mimovl.SIZES["tiny"]


def compute_golden_error(encoder, image=WIDE):
    return relative_error(encoder.encode(image), np.load(GOLDEN / f"{image.stem}.npy"))


@pytest.mark.parametrize("image", [WIDE, TALL, CAT], ids=lambda path: path.stem)
@pytest.mark.parametrize("checkpoint_name", ["tiny.gguf", "tiny"])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_matches_recorded_embeddings(tiny_files, checkpoint_name, image, kernels):
    encoder = mtmd.load(tiny_files / checkpoint_name, precision="float32", kernels=kernels)
    assert compute_golden_error(encoder, image) < TOLERANCE


@needs("llama_cpp")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window": 1},
        {"window": 24},
        {"window": 100, "modes": [1, 0, -1]},
        {"window": 4096},
        {"modes": [0, 1, 0, 1]},
        {"modes": [1, -1, 1]},
        {"heads": 8, "kv_heads": 2},
        {"heads": 3, "kv_heads": 3, "head_dim": 32},
        {"heads": 6, "kv_heads": 1, "head_dim": 80},
    ],
    ids=str,
)
def test_matches_llama_cpp_at_other_sizes(tmp_path, changes):
    from tests.tools.llamacpp import LlamaCppEncoder

    make_mimovl.write(tmp_path / "made.gguf", tmp_path / "safetensors", TINY | changes)
    file = rewrite_gguf(tmp_path / "made.gguf", tmp_path / "a.gguf", {"clip.vision.image_min_pixels": 1024})
    encoders = [mtmd.load(source, precision="float32") for source in (file, tmp_path / "safetensors")]
    with LlamaCppEncoder(file) as oracle:
        for size in [(32, 32), (64, 32), (32, 96), (160, 96), (1120, 32), (224, 416), (333, 211)]:
            expected = oracle.encode(noise(*size))
            for encoder in encoders:
                assert relative_error(encoder.encode(noise(*size), min_tokens=1), expected) < TOLERANCE, size


# llama.cpp cannot run the last three: it aborts unless both orders are in use, and caps the window.
@pytest.mark.parametrize("changes", [{}, {"modes": [1, 1]}, {"modes": [-1]}, {"window": 10**9}], ids=str)
def test_optimized_kernels_match_reference(tmp_path, changes):
    make_mimovl.write(file := tmp_path / "a.gguf", size=TINY | changes)
    optimized, baseline = (
        mtmd.load(file, precision="float32", kernels=name) for name in ("auto", "reference")
    )
    for size in [(32, 32), (96, 640), (800, 480)]:
        image = noise(*size)
        assert (
            relative_error(optimized.encode(image, min_tokens=1), baseline.encode(image, min_tokens=1)) < 1e-4
        )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_bfloat16_survives_activations_that_overflow_float16(tmp_path, kernels):
    make_mimovl.write(file := tmp_path / "a.gguf", kind="f16", outliers=True)
    expected = mtmd.load(file, precision="float32").encode(CAT)
    with torch.autocast("cpu", torch.float16):
        assert (
            mean_cosine(mtmd.load(file, precision="bfloat16", kernels=kernels).encode(CAT), expected) > 0.9995
        )


@pytest.mark.skipif(not select_instruction_set("int16"), reason="no int16 kernels for this CPU")
@pytest.mark.parametrize("outliers", [False, True])
def test_int16_is_closer_than_bfloat16(tmp_path, outliers):
    make_mimovl.write(file := tmp_path / "a.gguf", kind="f16", outliers=outliers)
    expected = mtmd.load(file, precision="float32").encode(CAT)
    encoder = mtmd.load(file, device="cpu", precision="int16")
    assert (encoder.kernels, encoder.precision) == ("native", "int16")
    assert mean_cosine(encoder.encode(CAT), expected) > 0.999995


@pytest.mark.parametrize(
    ("tensor_type", "cosine"),
    [("f16", 0.999999), ("bf16", 0.999999), ("q8_0", 0.999), ("q5_1", 0.98), ("q4_0", 0.9)],
)
def test_reads_each_tensor_type(tmp_path, tensor_type, cosine):
    make_mimovl.write(tmp_path / "a.gguf", kind=tensor_type)
    embedding = mtmd.load(tmp_path / "a.gguf", precision="float32").encode(WIDE)
    assert mean_cosine(embedding, np.load(GOLDEN / "wide.npy")) > cosine


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("outliers", [False, True])
def test_int8_approximates_float32(tmp_path, kernels, outliers):
    make_mimovl.write(file := tmp_path / "a.gguf", outliers=outliers)
    expected = mtmd.load(file, precision="float32").encode(CAT)
    assert (
        0.998
        < mean_cosine(mtmd.load(file, precision="int8", kernels=kernels).encode(CAT), expected)
        < 0.99999
    )


def test_merger_norm_can_be_overridden(tiny_gguf):
    encoder = mtmd.load(tiny_gguf, precision="float32", overrides={"merger_norm": "rms"})
    assert 0.05 < compute_golden_error(encoder) < 0.15


def shorten_window(monkeypatch):
    monkeypatch.setattr(geometry, "window_radius", lambda window, _: window - 1)


def drop_sinks(monkeypatch):
    attend = reference.ReferenceKernels.attend
    monkeypatch.setattr(
        reference.ReferenceKernels, "attend", lambda *args, out: attend(*args[:-1], None, out)
    )


def drop_column_order(monkeypatch):
    monkeypatch.setattr(geometry, "column_order", lambda grid, _: torch.arange(grid.rows * grid.cols))


def add_sink_to_first_key(monkeypatch):
    class PatchedTorch:
        def __getattr__(self, name):
            return getattr(torch, name)

        def cat(self, tensors, dim):
            logits, sinks = tensors
            if sinks.shape[-1] != 1:
                return torch.cat(tensors, dim)
            logits[..., :1] += sinks
            return logits

    monkeypatch.setattr(reference, "torch", PatchedTorch())


def swap_rope_axes(monkeypatch):
    angles = Rope2d.compute_angles
    monkeypatch.setattr(
        Rope2d, "compute_angles", lambda rope, positions, *rest: angles(rope, positions.flip(1), *rest)
    )


def tile_kv_heads(monkeypatch):
    def repeat_tiled(x, pattern, **sizes):
        return repeat(x, pattern.replace("(head group)", "(group head)"), **sizes)

    monkeypatch.setattr(reference, "repeat", repeat_tiled)


@pytest.mark.parametrize(
    "inject_bug",
    [shorten_window, drop_sinks, drop_column_order, add_sink_to_first_key, swap_rope_axes, tile_kv_heads],
)
def test_golden_check_detects_injected_bug(tiny_gguf, monkeypatch, inject_bug):
    inject_bug(monkeypatch)
    assert compute_golden_error(mtmd.load(tiny_gguf, kernels="reference")) > 10 * TOLERANCE


def test_tower_uses_permutations_from_patches(encoder):
    patches = encoder.preprocess(WIDE)
    row_ordered = replace(patches, column_order=patches.row_order, column_inverse=patches.row_inverse)
    assert relative_error(encoder.encode(row_ordered), encoder.encode(patches)) > 0.1

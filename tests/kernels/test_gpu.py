"""Kernels and whole towers on a CUDA GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import mtmd
from mtmd.kernels.interface import HeadLayout
from mtmd.kernels.selection import choose_kernels
from mtmd.preprocess.budget import Budget
from tests.kernels.test_kernels import (
    ATTENTION_CASES,
    LINEAR_CASES,
    REFERENCE,
    TOLERANCES,
    check_linear,
    run_attention,
)
from tests.support import CAT, GOLDEN, ROOT, TALL, mean_cosine, noise, relative_error
from tests.tools.tiny_models import SEEING

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = torch.device("cuda", 0)
few_examples = settings(max_examples=20)  # each new shape is compiled


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@few_examples
@given(case=ATTENTION_CASES)
def test_attention(name, precision, case):
    kernels = choose_kernels(name, precision, GPU)
    assert (
        relative_error(run_attention(kernels, **case), run_attention(REFERENCE, **case))
        < TOLERANCES[precision]
    )


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@few_examples
@given(case=LINEAR_CASES)
def test_linear(name, precision, case):
    check_linear(choose_kernels(name, precision, GPU), case)


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_mimovl_matches_llama_cpp(tiny_gguf, kernels):
    encoder = mtmd.load(tiny_gguf, precision="float32", kernels=kernels)
    assert encoder.device.type == "cuda"
    assert relative_error(encoder.encode(TALL), np.load(GOLDEN / "tall.npy")) < 1e-3


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("name", SEEING)
def test_every_family_matches_the_reference(tiny, name, kernels):
    images, directory = [CAT, TALL, noise(40, 90)], tiny(name)[0]
    expected = list(mtmd.load(directory, device="cpu", kernels="reference").encode_many(images))
    for precision, min_cosine in (("float32", 1 - 1e-8), ("auto", 0.9995), ("int8", 0.998)):
        encoder = mtmd.load(directory, precision=precision, kernels=kernels)
        for actual, reference in zip(encoder.encode_many(images), expected, strict=True):
            assert mean_cosine(actual, reference) > min_cosine


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_linear_with_the_large_tile(precision):
    case = {"seed": 0, "rows": 4001, "inputs": 256, "outputs": 1200, "activation": "swiglu"}
    case |= {"norm_kind": "rms", "biased": True, "float_output": False}
    check_linear(choose_kernels("triton", precision, GPU), case)


@pytest.mark.parametrize("size", [64, 72, 80, 128])
def test_long_sequences_that_share_a_query_block(size):
    case = 0, HeadLayout(2, 1, size), [1300, 900, 77], None, True, True
    kernels = choose_kernels("triton", "auto", GPU)
    assert relative_error(run_attention(kernels, *case), run_attention(REFERENCE, *case)) < 1e-2


@pytest.mark.parametrize("name", ["mimovl", "qwen25vl", "qwen3vl", "smolvlm"])
def test_forward_has_few_launches_per_block_and_never_synchronises(tiny, tiny_gguf, name):
    encoder = mtmd.load(tiny_gguf if name == "mimovl" else tiny(name)[0], kernels="triton")

    def count_launches(image):
        item = encoder.preprocess.open(image, Budget())
        encoder.encode(image)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda.set_sync_debug_mode("error")
            try:
                encoder._pipeline.runner([frame.patches for frame in item.frames(encoder.device)])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    block_count = len(encoder.config.modes)
    assert 8 * block_count <= count_launches(noise(448, 320)) <= 8 * block_count + 70


def test_linear_propagates_nan():
    for precision in ("bfloat16", "int8"):
        kernels = choose_kernels("triton", precision, GPU)
        x = torch.ones(2, 64, device="cuda")
        x[1, 5] = torch.nan
        out = kernels.linear(torch.ones(8, 64), None)(x, out=x.new_empty(2, 8))
        assert out.isnan().all(dim=1).tolist() == [False, True]


def test_triton_without_a_compiler_fails_without_a_traceback(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "mtmd", "inspect", tiny_gguf, "--kernels", "triton"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "the Triton kernels cannot run" in result.stderr
    assert "Traceback" not in result.stderr


def test_gpu_reply_matches_cpu_reply(tiny):
    cpu_chat, gpu_chat = (
        mtmd.load_chat(tiny("qwen3vl")[0], device=device, precision="float32") for device in ("cpu", "cuda")
    )
    expected = cpu_chat.generate("Hi", CAT, max_new_tokens=8).text
    assert gpu_chat.generate("Hi", CAT, max_new_tokens=8).text == expected

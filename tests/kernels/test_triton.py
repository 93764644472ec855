"""The Triton kernels where there is no GPU: in Triton's interpreter, and through its compiler."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import mtmd
from mtmd.kernels.interface import HeadLayout
from mtmd.kernels.selection import choose_kernels
from tests.kernels.test_kernels import (
    ATTENTION_CASES,
    LINEAR_CASES,
    REFERENCE,
    TOLERANCES,
    check_linear,
    run_attention,
)
from tests.support import GOLDEN, ROOT, TALL, needs, relative_error

pytestmark = [needs("triton"), pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs them")]


def create_interpreted_kernels(int8=False):
    """The interpreter has no bfloat16 matmul."""
    from mtmd.kernels.triton_kernels import TritonKernels

    return TritonKernels(torch.device("cpu"), torch.float32, int8=int8)


@settings(max_examples=20)
@given(case=ATTENTION_CASES.filter(lambda case: sum(case["lengths"]) * case["heads"].num_heads < 800))
def test_attention(case):
    actual = run_attention(create_interpreted_kernels(), **case)
    assert relative_error(actual, run_attention(REFERENCE, **case)) < TOLERANCES["float32"]


@pytest.mark.parametrize("int8", [False, True])
@settings(max_examples=15)
@given(case=LINEAR_CASES.filter(lambda case: case["rows"] < 100))
def test_linear(int8, case):
    check_linear(create_interpreted_kernels(int8), case)


def test_large_sink_zeroes_the_output():
    assert (
        run_attention(create_interpreted_kernels(), 0, HeadLayout(2, 1, 64), [70], 64, sink=500.0).abs().max()
        < 1e-30
    )


def test_triton_tower_matches_llama_cpp(tiny_gguf):
    encoder = mtmd.load(tiny_gguf, precision="float32", kernels="triton")
    assert relative_error(encoder.encode(TALL), np.load(GOLDEN / "tall.npy")) < 1e-3


def test_kernels_compile_to_hopper_wgmma(tmp_path):
    """The interpreter accepts code that the compiler rejects."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.tools.compile_triton"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    compiled = [line.split() for line in result.stdout.splitlines()]
    uses_wgmma = {(name, uses) for name, uses, _ in compiled if name in ("_attend", "_gemm")}
    assert uses_wgmma == {("_attend", "True"), ("_gemm", "True")}
    assert max(int(shared_bytes) for *_, shared_bytes in compiled) == 96 * 1024  # the large tile


def test_triton_is_never_the_default():
    assert choose_kernels("auto", "float32", torch.device("cuda")).name == "torch"

"""Compile the Triton kernels for sm_90 with no GPU, and print what each uses of it."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mtmd.kernels.interface import HeadLayout
from mtmd.kernels.triton_kernels import TritonKernels
from tests.kernels.test_kernels import run_attention, run_linear


def compile_instead_of_launching(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        print(compiled.name, "wgmma" in compiled.asm["ptx"], compiled.metadata.shared)

    return launch


if __name__ == "__main__":
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    plain, int8 = (TritonKernels(torch.device("cpu"), torch.bfloat16, int8=it) for it in (False, True))
    run_attention(plain, 0, HeadLayout(4, 1, 64), [300], 64, roped=True, sink=0.0)
    run_attention(plain, 0, HeadLayout(2, 2, 72), [300], None)
    run_linear(plain, 0, 9, 128, 64, "gelu", "layer", biased=True, float_output=False)
    run_linear(int8, 0, 9, 128, 64, "gelu_tanh", "rms", biased=False, float_output=False)
    for kernels in (plain, int8):
        run_linear(kernels, 0, 3000, 512, 1280, "swiglu", "rms", biased=True, float_output=False)

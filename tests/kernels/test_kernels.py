"""Every fast kernel against its reference."""

from functools import cache, partial

import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mtmd.kernels.interface import HeadLayout, Norm
from mtmd.kernels.reference import ReferenceKernels
from mtmd.kernels.selection import list_instruction_sets
from mtmd.kernels.torch_kernels import TorchKernels
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.preprocess.geometry import invert
from tests.support import relative_error

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU)


def create_native_kernels(instruction_set=None, **options):
    from mtmd.kernels.native import NativeKernels

    return NativeKernels(instruction_set or list_instruction_sets()[-1], **options)


NATIVE_KERNELS = [
    pytest.param(
        partial(create_native_kernels, isa, int8=int8), id=f"{isa.name}-{'int8' if int8 else isa.precision}"
    )
    for isa in list_instruction_sets() or ()
    for int8 in (False, True)
]
FAST_KERNELS = [
    *NATIVE_KERNELS,
    pytest.param(lambda: TorchKernels(CPU, torch.float32, int8=True), id="torch-int8-float32"),
    pytest.param(lambda: TorchKernels(CPU, torch.bfloat16, int8=True), id="torch-int8"),
    pytest.param(lambda: TorchKernels(CPU, torch.float32), id="torch-float32"),
    pytest.param(lambda: TorchKernels(CPU, torch.bfloat16), id="torch-bfloat16"),
    pytest.param(lambda: TorchKernels(CPU, torch.float32, private_operators=False), id="public-float32"),
    pytest.param(lambda: TorchKernels(CPU, torch.bfloat16, private_operators=False), id="public-bfloat16"),
]
TOLERANCES = {"float32": 1e-5, "int16": 2e-3, "bfloat16": 1e-2, "int8": 4e-2}


def build_metadata(lengths, radius, shuffled, device):
    order = torch.randperm(sum(lengths)) if shuffled else torch.arange(sum(lengths))
    return AttentionMetadata(tuple(lengths), order.to(device), invert(order).to(device), radius)


def run_attention(kernels, seed, heads, lengths, radius, shuffled=False, roped=False, sink=None):
    torch.manual_seed(seed)
    count, device = sum(lengths), kernels.device
    qkv = torch.randn(count, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size).bfloat16()
    angles = (10 * torch.rand(count, heads.head_size // 2)).to(device)
    rotary = Rotary(angles.cos(), angles.sin()) if roped else None
    sinks = None if sink is None or radius is None else (sink + torch.randn(heads.num_heads)).to(device)
    metadata = build_metadata(lengths, radius, shuffled, device)
    out = torch.full(
        (count, heads.num_heads * heads.head_size), torch.nan, dtype=kernels.dtype, device=device
    )
    return kernels.attend(qkv.to(out), heads, metadata, rotary, sinks, out).float().cpu()


reference_attention = cache(partial(run_attention, REFERENCE))  # it is slower than any kernel that it checks
LENGTHS = [1, 2, 15, 63, 64, 65, 129, 331]
ATTENTION_CASES = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**16),
        "heads": st.builds(
            lambda keys, group, size: HeadLayout(keys * group, keys, size),
            st.integers(1, 3),
            st.sampled_from([1, 2, 3, 4]),
            st.sampled_from([64, 72, 80, 8, 128]),
        ),
        "lengths": st.lists(st.sampled_from(LENGTHS), min_size=1, max_size=3).map(tuple),
        "radius": st.sampled_from([None, None, 0, 1, 24, 64, 100, 400]),
        "shuffled": st.booleans(),
        "roped": st.booleans(),
        "sink": st.sampled_from([None, -200.0, 0.0, 4.0, 30.0]),
    }
)


@pytest.mark.parametrize("create_kernels", FAST_KERNELS)
@hypothesis.seed(0)  # the same cases for every kernel, so that they share the reference's results
@given(case=ATTENTION_CASES)
def test_attention(create_kernels, case):
    kernels = create_kernels()
    actual, expected = run_attention(kernels, **case), reference_attention(**case)
    # With a large sink, the tokens' norms vary so much that only the largest would be checked.
    norms = expected.norm(dim=1, keepdim=True) if case["sink"] == 30 and case["radius"] is not None else 1
    assert relative_error(actual / norms, expected / norms) < TOLERANCES[kernels.precision]


@pytest.mark.parametrize("create_kernels", FAST_KERNELS)
@pytest.mark.parametrize("radius", [None, 64])
def test_attention_longer_than_any_tile(create_kernels, radius):
    kernels, case = create_kernels(), (0, HeadLayout(4, 1, 64), (2309, 77), radius, True, True, 4.0)
    assert (
        relative_error(run_attention(kernels, *case), reference_attention(*case))
        < TOLERANCES[kernels.precision]
    )


@pytest.mark.parametrize("create_kernels", FAST_KERNELS)
def test_large_sink_zeroes_the_output(create_kernels):
    assert run_attention(create_kernels(), 0, HeadLayout(4, 2, 64), [131], 64, sink=500.0).abs().max() < 1e-30


def test_banded_attention_memory_is_linear_in_length():
    class AllocationTracker(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    with AllocationTracker() as tracker:
        run_attention(TorchKernels(CPU, torch.float32), 0, HeadLayout(2, 1, 8), [8000], 64, sink=0.0)
    assert 0 < tracker.size < 8000**2 / 16


def run_linear(kernels, seed, rows, inputs, outputs, activation, norm_kind, biased, float_output):
    """Return a layer's output, and a residual to which a layer without activation was added."""
    torch.manual_seed(seed)
    weight = (torch.randn(outputs * (2 if activation == "swiglu" else 1), inputs) / inputs**0.5).bfloat16()
    bias = torch.randn(len(weight)) if biased else None
    scale, shift, x, residual = (
        torch.randn(shape).to(kernels.device) for shape in (inputs, inputs, (rows, inputs), (rows, outputs))
    )
    norm = norm_kind and Norm(norm_kind, scale, shift if biased else None, 1e-6)
    out = torch.full_like(residual, torch.nan, dtype=torch.float32 if float_output else kernels.dtype)
    kernels.linear(weight, bias, activation)(x + 0.5, out=out, norm=norm)
    kernels.linear(weight[:outputs], bias[:outputs] if biased else None).add_to(residual, x.to(kernels.dtype))
    return out.float().cpu(), residual.cpu()


LINEAR_CASES = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**16),
        "rows": st.sampled_from([1, 5, 6, 7, 61, 200, 1031]),
        "inputs": st.sampled_from([24, 64, 75, 588, 1300]),
        "outputs": st.sampled_from([15, 16, 64, 100, 333]),
        "activation": st.sampled_from([None, "swiglu", "gelu", "gelu_tanh", "quick_gelu"]),
        "norm_kind": st.sampled_from([None, "rms", "layer"]),
        "biased": st.booleans(),
        "float_output": st.booleans(),
    }
)


def run_linear_with_seeds(kernels, **case):
    """The rounding error of a few values is noisy, so a small layer runs with several seeds."""
    seeds = range(case["seed"], case["seed"] + 1 + 200 // (case["rows"] * case["outputs"]))
    results = (run_linear(kernels, **case | {"seed": seed}) for seed in seeds)
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


reference_linear = cache(partial(run_linear_with_seeds, REFERENCE))


def check_linear(kernels, case):
    for actual, expected in zip(
        run_linear_with_seeds(kernels, **case), reference_linear(**case), strict=True
    ):
        assert relative_error(actual, expected) < TOLERANCES[kernels.precision]


@pytest.mark.parametrize("create_kernels", FAST_KERNELS)
@hypothesis.seed(0)
@given(case=LINEAR_CASES)
def test_linear(create_kernels, case):
    check_linear(create_kernels(), case)

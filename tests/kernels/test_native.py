"""The C module's argument validation and integer limits. test_kernels.py tests typical inputs."""

import numpy as np
import pytest
import torch

from mtmd.kernels.interface import HeadLayout
from mtmd.kernels.selection import list_instruction_sets
from mtmd.kernels.torch_linear import build_hadamard
from tests.kernels.test_kernels import (
    CPU,
    NATIVE_KERNELS,
    REFERENCE,
    TOLERANCES,
    build_metadata,
    create_native_kernels,
    run_attention,
)
from tests.support import needs_native, relative_error

pytestmark = needs_native
DECODER_LAYERS = (40, 32), (16, 40), (40, 24), (24, 40), (40, 9)


def zeros_f32(*shape):
    return np.zeros(shape, np.float32)


def zeros_u16(*shape):
    return np.zeros(shape, np.uint16)


def zero_bytes(size=2**20):
    from mtmd.kernels.native import allocate_aligned

    aligned = allocate_aligned(size)
    aligned[:] = 0
    return aligned


def make_read_only(array):
    array.flags.writeable = False
    return array


def build_valid_arguments():
    layer, common = (40, 20, 0, 0, False), {"scratch": zero_bytes(), "threads": 2}
    return {
        "pack": {"layer": layer, "packed": zero_bytes(), "weight": zeros_f32(20, 40), "bias": zeros_f32(20)}
        | common,
        "linear": {
            "layer": layer,
            "packed": zero_bytes(),
            "x": zeros_f32(3, 40),
            "norm": (zeros_f32(40), None, 1e-6, False),
            "out": zeros_f32(3, 20),
            "add": True,
        }
        | common,
        "attend": {
            "shape": (5, 2, 1, 8, False),
            "qkv": zeros_f32(5, 32),
            "order": np.arange(5),
            "lengths": np.array([2, 3]),
            "radius": 1,
            "rotary": (zeros_f32(5, 4), zeros_f32(5, 4)),
            "sinks": zeros_f32(2),
            "out": zeros_f32(5, 16),
        }
        | common,
        "decode": {
            "shape": (1, 2, 1, 8, 1e-6, *((*sizes, 0, 0, False) for sizes in DECODER_LAYERS)),
            "weights": (*(zero_bytes() for _ in range(5)), zeros_f32(3, 40), None, zeros_f32(9, 40)),
            "x": zeros_f32(3, 40),
            "deepstack": zeros_f32(3, 40),
            "rotary": (zeros_f32(3, 4), zeros_f32(3, 4)),
            "pages": zero_bytes(),
            "spans": [(np.array([2]), 0, 2), (np.array([1, 0]), 70, 1)],
            "outputs": (np.array([1, 2]), zeros_f32(2, 9)),
        }
        | common,
    }


@pytest.mark.parametrize(
    ("function", "name", "make_value", "message"),
    [
        ("pack", "weight", lambda _: zeros_f32(19, 40), "weight has the wrong shape"),
        ("pack", "bias", lambda _: np.zeros(20), "bias has the wrong type"),
        ("pack", "packed", lambda _: zero_bytes(64), "packed is too small"),
        ("pack", "layer", lambda _: (10**6, 20, 0, 0, False), "out of range"),
        ("pack", "layer", lambda _: (40, 20, 0, 3, False), "out of range"),
        ("pack", "layer", lambda _: (40, 20, 0, 0, True), "weight has the wrong type"),
        ("pack", "isa", lambda _: "mmx", "is unknown"),
        ("pack", "threads", lambda _: 0, "out of range"),
        ("linear", "x", lambda _: zeros_f32(3, 41), "x has the wrong shape"),
        ("linear", "x", lambda _: zeros_f32(40, 3).T, "x is not contiguous"),
        ("linear", "x", lambda _: zeros_f32(3, 80)[:, ::2], "x is not contiguous"),
        ("linear", "x", lambda _: np.zeros((3, 40), np.float16), "x has the wrong type"),
        ("linear", "out", lambda _: zeros_f32(2, 20), "out has the wrong shape"),
        ("linear", "out", lambda _: zeros_u16(3, 20), "out has the wrong type"),
        ("linear", "out", lambda _: make_read_only(zeros_f32(3, 20)), "read-only"),
        ("linear", "out", lambda args: args["x"].ravel()[:60].reshape(3, 20), "overlaps"),
        ("linear", "norm", lambda _: (zeros_f32(39), None, 1e-6, False), "weight has the wrong shape"),
        ("linear", "scratch", lambda _: zero_bytes()[1:], "scratch is not aligned"),
        ("linear", "scratch", lambda _: zero_bytes(64), "scratch is too small"),
        ("attend", "qkv", lambda _: zeros_u16(5, 32), "qkv has the wrong type"),
        ("attend", "order", lambda _: np.arange(1, 6), "order is out of range"),
        ("attend", "order", lambda _: np.arange(-1, 4), "order is out of range"),
        ("attend", "order", lambda _: np.arange(5, dtype=np.int32), "order has the wrong type"),
        ("attend", "lengths", lambda _: np.array([2, 2]), "do not add up"),
        ("attend", "lengths", lambda _: np.array([6, -1]), "do not add up"),
        ("attend", "radius", lambda _: -1, "negative"),
        ("attend", "rotary", lambda _: (zeros_f32(5, 4), zeros_f32(4, 4)), "sin has the wrong shape"),
        ("attend", "sinks", lambda _: zeros_f32(1), "sinks has the wrong shape"),
        ("attend", "shape", lambda _: (5, 3, 2, 8, False), "out of range"),
        ("attend", "shape", lambda _: (5, 2, 1, 256, False), "out of range"),
        ("decode", "shape", lambda args: (1, 4, *args["shape"][2:]), "out of range"),
        ("decode", "shape", lambda args: (2, *args["shape"][1:]), "norms has the wrong shape"),
        ("decode", "weights", lambda args: (zero_bytes(64), *args["weights"][1:]), "packed is too small"),
        ("decode", "weights", lambda args: (*args["weights"][:7], zeros_f32(8, 40)), "head_rows has the"),
        ("decode", "deepstack", lambda _: zeros_f32(4, 40), "deepstack has the wrong shape"),
        ("decode", "rotary", lambda _: (zeros_f32(2, 4), zeros_f32(3, 4)), "cos has the wrong shape"),
        ("decode", "spans", lambda _: [(np.array([0]), 0, 2)], "do not add up"),
        ("decode", "spans", lambda _: [(np.array([0]), -1, 3)], "do not add up"),
        ("decode", "spans", lambda _: [(np.array([0]), 10**6, 3)], "a block table has the wrong shape"),
        ("decode", "spans", lambda _: [(np.array([-1]), 0, 3)], "a block table is out of range"),
        ("decode", "pages", lambda _: zero_bytes(64), "a block table is out of range"),
        ("decode", "pages", lambda args: args["weights"][0], "overlaps"),
        ("decode", "outputs", lambda _: (np.arange(4), zeros_f32(4, 9)), "logits has the wrong shape"),
        ("decode", "outputs", lambda _: (np.array([3]), zeros_f32(1, 9)), "output_indexes is out of range"),
        ("decode", "scratch", lambda _: zero_bytes(64), "scratch is too small"),
    ],
)
def test_invalid_argument_is_rejected(function, name, make_value, message):
    from mtmd.kernels import _native

    arguments = {"isa": list_instruction_sets()[0].name} | build_valid_arguments()[function]
    getattr(_native, function)(*arguments.values())
    with pytest.raises(ValueError, match=message):
        getattr(_native, function)(*(arguments | {name: make_value(arguments)}).values())


def test_unsupported_instruction_set_is_rejected():
    from mtmd.kernels import _native

    missing = [name for name, _, present in _native.instruction_sets() if not present]
    if not missing:
        pytest.skip("this CPU supports every instruction set")
    with pytest.raises(ValueError, match="lacks the instructions"):
        _native.pack(missing[0], *build_valid_arguments()["pack"].values())


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_output_is_bit_equal_for_any_thread_count(create_kernels, threads, monkeypatch):
    def run():
        attended = run_attention(create_kernels(), 0, HeadLayout(6, 2, 72), [1100, 41], 30, True, True, 1.0)
        layer = create_kernels().linear(torch.randn(140, 432).bfloat16(), None, "swiglu")
        return layer(attended, out=torch.empty(1141, 70))

    expected = run()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert torch.equal(run(), expected)


def test_oversized_head_falls_back_to_torch():
    case = 0, HeadLayout(2, 1, 160), [70], 8
    assert (
        relative_error(run_attention(create_native_kernels(), *case), run_attention(REFERENCE, *case)) < 1e-2
    )


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("inputs", [64, 256, 1280, 32768])
def test_inputs_parallel_to_the_weights_do_not_overflow(create_kernels, inputs):
    """Each row is multiplied by itself and its negative. Some are flat before the rotation, some after."""
    torch.manual_seed(0)
    spikes = torch.zeros(2, inputs)
    spikes[0, ::256], spikes[1, 0] = 1, 1
    blocky = torch.randn(3, inputs // 32).sign().repeat_interleave(32, dim=1)
    rotation = (
        torch.kron(build_hadamard(CPU)[:4, :4] * 4, build_hadamard(CPU))
        if inputs >= 256
        else build_hadamard(CPU)
    )
    flat_once_rotated = (blocky.view(-1, len(rotation)) @ rotation).view_as(blocky)
    rows = torch.cat([torch.ones(1, inputs), spikes, blocky, flat_once_rotated, torch.randn(2, inputs)])
    rows = (rows / rows.norm(dim=1, keepdim=True)).bfloat16().float()
    weight, kernels = torch.cat([rows, -rows]), create_kernels()
    actual = kernels.linear(weight, None)(rows, out=torch.empty(len(rows), len(weight)))
    assert (actual - rows @ weight.T).abs().max() < 2 * TOLERANCES[kernels.precision]


def compute_attention_error(kernels, q, k, v):
    qkv, heads = torch.cat([q, k, v], dim=1).bfloat16(), HeadLayout(1, 1, q.shape[1])
    metadata = build_metadata([len(q)], None, False, CPU)
    actual, expected = (
        each.attend(
            qkv.to(each.dtype), heads, metadata, None, None, torch.empty(q.shape, dtype=each.dtype)
        ).float()
        for each in (kernels, REFERENCE)
    )
    return relative_error(actual, expected) / TOLERANCES[kernels.precision]


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_keys_and_values_do_not_overflow(create_kernels, sign):
    ones = torch.ones(300, 128)
    assert compute_attention_error(create_kernels(), ones, ones, sign * ones) < 1


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
def test_keys_parallel_to_the_queries_do_not_saturate(create_kernels):
    """Key 0 matches the queries in every channel, and scores highest only if no partial sum saturates."""
    q, k, v = torch.full((8, 64), 0.5), torch.zeros(8, 64), torch.eye(8, 64)
    k[0], k[1, ::2] = 1, 1.5
    assert compute_attention_error(create_kernels(), q, k, v) < 1


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
def test_small_attention_weights_survive_a_dominant_key(create_kernels):
    """Real towers have a sink token with a near-zero value. Each other key gets 1 / 20,000 of its weight."""
    torch.manual_seed(0)
    q, k, v = torch.zeros(2000, 64), torch.zeros(2000, 64), torch.randn(2000, 64) + 1
    direction = torch.nn.functional.normalize(torch.randn(64), dim=0)
    q[:], k[0], v[0] = 8 * direction, 10 * direction, 0
    assert compute_attention_error(create_kernels(), q, k, v) < 1


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
def test_outlier_token_does_not_degrade_other_tokens(create_kernels):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 100, 64)
    q[:, 0], k[7], v[7] = 2, -1e4 * torch.eye(64)[0], 1e5
    assert compute_attention_error(create_kernels(), q, k, v) < 1


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("size", [64, 72])
def test_outlier_key_channel_does_not_degrade_other_channels(create_kernels, size):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 200, size)
    k[:, -1] += 30
    assert compute_attention_error(create_kernels(), q, k, v) < 1


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
def test_float_layer_preserves_small_inputs_beside_outliers(create_kernels):
    torch.manual_seed(0)
    x, weight = torch.randn(9, 200), torch.randn(40, 200).bfloat16()
    x[:, 0] *= 1e5
    weight[:, 0] /= 1e5
    actual = create_kernels().linear(weight, None, min_precision="float")(x, out=torch.empty(9, 40))
    assert relative_error(actual, x @ weight.float().T) < TOLERANCES["bfloat16"]


@pytest.mark.parametrize("create_kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf])
def test_integer_kernels_propagate_non_finite_values(create_kernels, non_finite):
    kernels, x = create_kernels(), torch.ones(2, 64)
    x[1, 5] = non_finite
    out = kernels.linear(torch.ones(8, 64), None, "gelu")(x, out=torch.empty(2, 8))
    assert out.isfinite().any(dim=1).tolist() == [True, False]
    for column in (3, 8 + 3, 16 + 3):
        qkv = torch.ones(5, 24, dtype=kernels.dtype)
        qkv[2, column] = non_finite
        out = kernels.attend(
            qkv, HeadLayout(1, 1, 8), build_metadata([5], None, False, CPU), None, None, qkv.new_empty(5, 8)
        )
        assert not out.isfinite().all()

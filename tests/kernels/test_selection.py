"""Kernel selection for each CPU, and its messages."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mtmd
from mtmd.checkpoint.loading.loader import Loader
from mtmd.kernels import selection, torch_linear
from mtmd.kernels.selection import list_instruction_sets
from mtmd.kernels.torch_kernels import TorchKernels
from mtmd.preprocess.batch import pack_frames
from mtmd.preprocess.budget import Budget
from tests.kernels.test_kernels import CPU
from tests.support import WIDE, needs_native, noise

X86 = dict.fromkeys(("avx2", "avx_vnni", "avx512", "avx512_vnni"), "int16") | {"avx512_bf16": "bfloat16"}
ARM = {"neon": "float32", "neon_dotprod": "float32", "neon_i8mm": "bfloat16"}
CPUS = {
    "ivy bridge": (X86, []),
    "zen 3": (X86, ["avx2"]),
    "alder lake": (X86, ["avx2", "avx_vnni"]),
    "ice lake": (X86, ["avx2", "avx512", "avx512_vnni"]),
    "zen 5": (X86, [*X86]),
    "sapphire rapids": (X86, [*X86, "amx_bf16"]),
    "graviton 2": (ARM, ["neon", "neon_dotprod"]),
    "graviton 3": (ARM, [*ARM]),
}


@pytest.fixture
def mock_cpu(monkeypatch):
    def set_cpu(cpu, max_isa=""):
        compiled, features = CPUS[cpu]
        table = [(name, precision, name in features) for name, precision in compiled.items()]
        monkeypatch.setattr("mtmd.kernels._native.instruction_sets", lambda: table)
        monkeypatch.setattr(selection, "cpu_has", lambda feature: feature in features)
        monkeypatch.setattr("sys.platform", "linux")
        monkeypatch.setenv("MTMD_MAX_ISA", max_isa)

    return set_cpu


@needs_native
@pytest.mark.parametrize(
    ("cpu", "max_isa", "precision", "expected"),
    [
        ("ivy bridge", "", "auto", None),
        ("zen 3", "", "auto", ("avx2", "int16")),
        ("zen 3", "", "int8", ("avx2", "int8")),
        ("zen 3", "", "float32", None),
        ("zen 3", "", "bfloat16", None),
        ("zen 3", "avx512_bf16", "auto", ("avx2", "int16")),
        ("alder lake", "", "auto", ("avx_vnni", "int16")),
        ("ice lake", "", "int8", ("avx512_vnni", "int8")),
        ("ice lake", "avx_vnni", "auto", ("avx2", "int16")),
        ("zen 5", "", "auto", ("avx512_bf16", "bfloat16")),
        ("zen 5", "", "int16", ("avx512_vnni", "int16")),
        ("zen 5", "AVX2", "auto", ("avx2", "int16")),
        ("sapphire rapids", "", "auto", None),
        ("sapphire rapids", "avx2", "auto", ("avx2", "int16")),
        ("graviton 2", "", "auto", ("neon_dotprod", "float32")),
        ("graviton 3", "", "auto", ("neon_i8mm", "bfloat16")),
        ("graviton 3", "", "float32", ("neon_dotprod", "float32")),
        ("graviton 3", "", "int16", None),
    ],
)
def test_selection_follows_cpu_features_and_max_isa(mock_cpu, cpu, max_isa, precision, expected):
    mock_cpu(cpu, max_isa)
    kernels = selection.choose_kernels("auto", precision, CPU)
    assert (None if kernels.name == "torch" else (kernels.isa, kernels.precision)) == expected
    assert kernels.performance_hint is None


@needs_native
def test_unknown_max_isa_is_rejected(mock_cpu):
    mock_cpu("zen 3", "avx3")
    with pytest.raises(mtmd.CheckpointError, match=r"MTMD_MAX_ISA must be one of avx2, .* not 'avx3'"):
        selection.choose_kernels("auto", "auto", CPU)


@needs_native
def test_inspect_names_the_instruction_set(shell, tiny_gguf, monkeypatch):
    for isa in list_instruction_sets():
        monkeypatch.setenv("MTMD_MAX_ISA", isa.name)
        _, out, _ = shell("mtmd", "inspect", tiny_gguf, "--device", "cpu", "--kernels", "native")
        assert f"native, {isa.precision} on cpu\ninstruction set       {isa.name}\n" in out


def test_transformers_text_model_stays_in_floating_point(tiny):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], device="cpu", precision="int16", text_backend="transformers")
    assert {weight.dtype for weight in chat._reply_generator.backend._model.parameters()} == {
        selection.select_float_dtype("auto", CPU)
    }
    assert chat.generate("Hi", WIDE, max_new_tokens=3).completion_tokens == 3


@pytest.mark.parametrize(
    ("has_vnni", "call_count"), [(False, 0), (True, torch.backends.mkldnn.is_available())]
)
def test_torch_linear_matmul_runs_only_where_it_is_fast(monkeypatch, has_vnni, call_count):
    calls, int_mm = [], torch._int_mm
    monkeypatch.setattr(torch_linear, "cpu_has", lambda _: has_vnni)
    monkeypatch.setattr(torch, "_int_mm", lambda *args: calls.append(args) or int_mm(*args))
    layer = TorchKernels(CPU, torch.float32, int8=True).linear(torch.eye(600, 70), None)
    x = torch.randn(9, 70, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(layer(x, out=torch.empty(9, 600))[:, :70], x, atol=0.05)
    assert len(calls) == call_count


@pytest.mark.parametrize(
    ("features", "options", "slow_seconds", "count"),
    [
        (["avx2"], {}, 0, 1),
        (["neon"], {"precision": "int8"}, 0, 1),
        (["avx2"], {}, 1000, 0),
        (["avx2"], {"kernels": "torch"}, 0, 0),
        (["avx2"], {"precision": "float32"}, 0, 0),
        (["avx2", "amx_bf16"], {}, 0, 0),
        ([], {}, 0, 0),
    ],
)
def test_slow_encode_warns_once_if_native_kernels_are_not_built(
    tiny_gguf, monkeypatch, features, options, slow_seconds, count
):
    monkeypatch.setattr(selection, "list_instruction_sets", lambda: None)
    monkeypatch.setattr(selection, "cpu_has", lambda feature: feature in features)
    monkeypatch.setattr("mtmd.encoding.pipeline._SLOW_SECONDS", slow_seconds)
    encoder = mtmd.load(tiny_gguf, device="cpu", **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        encoder.encode(WIDE)
        encoder.encode(WIDE)
    assert sum("were not built" in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize("name", ["mimovl", "qwen25vl", "qwen3vl", "smolvlm"])
def test_accelerator_forward_has_constant_launch_count_and_no_readback(tiny, tiny_gguf, name):
    """The meta device simulates a GPU: it has no values, so reading one raises."""

    class LaunchCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **(kwargs or {}))

    meta = torch.device("meta")
    loader = Loader(overrides={} if name == "smolvlm" else {"max_pixels": 1792**2})
    lazy_model = loader.open_model(tiny_gguf if name == "mimovl" else tiny(name)[0])
    pipeline = loader.build_pipeline(lazy_model, TorchKernels(meta, torch.bfloat16))

    def count_launches(side):
        item = pipeline.preprocessor.open(noise(side, side), Budget())
        frames = [frame.patches for frame in item.frames(meta)]
        batch, model = pack_frames(frames, lazy_model.config, meta), pipeline.runner.model
        with LaunchCounter() as counter:
            model.project(batch, *model.tower(batch, lazy_model.config.head.tapped_blocks))
        return counter.count

    launch_count = count_launches(224)
    assert launch_count > 0
    assert count_launches(1792) == launch_count

"""Selects the kernels, and the instruction set of the native ones, for a device and a precision."""

import os
import platform
import sys
from typing import NamedTuple

import torch

from mtmd.devices import cpu_has, has_fast_bfloat16
from mtmd.errors import CheckpointError
from mtmd.extras import require
from mtmd.kernels.interface import Kernels
from mtmd.kernels.reference import ReferenceKernels
from mtmd.kernels.torch_kernels import TorchKernels

PRECISIONS = ("auto", "float32", "bfloat16", "int16", "int8")
KERNEL_SETS = ("auto", "native", "torch", "triton", "reference")
_NOT_BUILT = "they were not built, which requires GCC or Clang and Python's headers at install time"


class InstructionSet(NamedTuple):
    """An instruction set of the C kernels."""

    name: str
    precision: str
    """The precision of its matmuls, unless int8 is requested."""


def list_instruction_sets() -> list[InstructionSet] | None:
    """Return the sets that the CPU supports and MTMD_MAX_ISA allows, slowest first; None if not built."""
    try:
        from mtmd.kernels import _native
    except ImportError:
        return None
    compiled = _native.instruction_sets()
    if limit := os.environ.get("MTMD_MAX_ISA"):
        names = [name for name, _, _ in compiled]
        if limit.lower() not in names:
            raise CheckpointError(
                f"MTMD_MAX_ISA must be one of {', '.join(names)} on this CPU, not {limit!r}"
            )
        compiled = compiled[: names.index(limit.lower()) + 1]
    return [InstructionSet(name, precision) for name, precision, is_supported in compiled if is_supported]


def select_instruction_set(precision: str) -> InstructionSet | None:
    fastest_first = reversed(list_instruction_sets() or [])
    return next((isa for isa in fastest_first if precision in ("auto", "int8", isa.precision)), None)


def choose_kernels(name: str, precision: str, device: torch.device) -> Kernels:
    for option, value, choices in (("precision", precision, PRECISIONS), ("kernels", name, KERNEL_SETS)):
        if value not in choices:
            raise CheckpointError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    if name == "reference":
        if precision not in ("auto", "float32", "int16"):
            raise CheckpointError(f"the reference kernels run in float32, not {precision}")
        return ReferenceKernels(device)
    # Only x86 has int16 kernels. The others run "int16" in float32, which is at least as accurate.
    dtype = select_float_dtype("float32" if precision == "int16" else precision, device)
    if name == "triton":  # never the default, since they have not run on a GPU
        return _create_triton_kernels(precision, device, dtype)
    if name == "native" or (name == "auto" and not get_native_skip_reason(precision, device)):
        return _create_native_kernels(precision, device)
    hint = _get_performance_hint(precision, device) if name == "auto" else None
    return TorchKernels(device, dtype, int8=precision == "int8", performance_hint=hint)


def choose_dense_kernels(name: str, precision: str, kernels: Kernels) -> Kernels | None:
    """Return the kernels for dense features, or None to use `kernels`, which `name` and `precision` chose.

    bfloat16 is accurate on average but not for every patch, so "auto" means int16 here, or else float32.
    """
    if precision != "auto" or kernels.precision != "bfloat16":
        return None
    return choose_kernels("auto" if name == "native" else name, "int16", kernels.device)


def select_float_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of floating-point matmuls. It is never float16, which MiMo's activations overflow."""
    if precision == "bfloat16" or (precision != "float32" and has_fast_bfloat16(device)):
        return torch.bfloat16
    return torch.float32


def _create_native_kernels(precision: str, device: torch.device) -> Kernels:
    if device.type != "cpu" or (instruction_set := select_instruction_set(precision)) is None:
        raise CheckpointError(f"the native kernels cannot run: {get_native_skip_reason(precision, device)}")
    from mtmd.kernels.native import NativeKernels

    return NativeKernels(instruction_set, int8=precision == "int8")


def get_native_skip_reason(precision: str, device: torch.device) -> str | None:
    """Return the reason why "auto" does not select the native kernels, or None if it does."""
    if device.type != "cpu":
        return "they are for CPUs"
    if (sets := list_instruction_sets()) is None:
        return _NOT_BUILT
    if (selected := select_instruction_set(precision)) is None:
        return f"they have no {precision} on this CPU" if sets else "this CPU has neither AVX2 nor NEON"
    if _has_matrix_units(precision) and selected.precision != "int16":
        return "PyTorch's use this CPU's matrix units"
    return None


def _has_matrix_units(precision: str) -> bool:
    """Detect Intel's AMX, or Apple's units, which only its own floating-point library can use."""
    is_apple = sys.platform == "darwin" and platform.machine() == "arm64"
    return cpu_has("amx_bf16") or (is_apple and precision != "int8")


def _create_triton_kernels(precision: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    require("triton", extra="triton", purpose="kernels='triton'", error=CheckpointError)
    from mtmd.kernels.triton_kernels import INTERPRETED, TritonKernels, get_launch_error

    if device.type == "cpu" and not INTERPRETED:
        raise CheckpointError("the Triton kernels need a GPU, or TRITON_INTERPRET=1 to test them on a CPU")
    if failure := get_launch_error(device):
        raise CheckpointError(f"the Triton kernels cannot run: {failure}")
    return TritonKernels(device, dtype, int8=precision == "int8")


def _get_performance_hint(precision: str, device: torch.device) -> str | None:
    """Return a hint if the native kernels are not built but would be faster than PyTorch's on this CPU."""
    has_simd = device.type == "cpu" and (cpu_has("avx2") or cpu_has("neon"))
    would_select = has_simd and not _has_matrix_units(precision)
    if would_select and precision not in ("float32", "bfloat16") and list_instruction_sets() is None:
        return f"the native kernels would be faster here, but {_NOT_BUILT}; add those and reinstall mtmd"
    return None

"""What the hardware offers."""

import ctypes
import os
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from mtmd.errors import CheckpointError, brief

_MOST_THREADS = 1024
_OMP_PAUSE_SOFT = 1

# A forked child would wait for ever for OpenMP's threads, which PyTorch and the native kernels share. So they
# end before a fork, and each process starts its own when it next needs them.
if os.name == "posix" and hasattr(_process := ctypes.CDLL(None), "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: _process.omp_pause_resource_all(_OMP_PAUSE_SOFT))


def choose_device(device: str | int | torch.device | None) -> torch.device:
    """Return the named device once it has proved to work, or the best one present."""
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except Exception as error:  # each of torch's back ends fails in its own way
        raise CheckpointError(f"device {device!r} cannot be used: {brief(error)}") from error
    return probe.device


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the thread's current GPU, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU's queue, where that is safe: CUDA stages pageable memory at once."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        has_instructions = any(map(cpu_has, ("avx512_bf16", "amx_bf16", "bf16")))
        return has_instructions and bool(torch.backends.mkldnn.is_available())
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type == "xpu"


def use_threads(threads: int | None) -> None:
    if threads is None:
        return
    if type(threads) is not int or not 1 <= threads <= _MOST_THREADS:
        raise CheckpointError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}")
    torch.set_num_threads(threads)

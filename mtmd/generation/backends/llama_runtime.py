"""Process-level control of llama.cpp: its log, a model's lifetime, and the placement of its weights."""

import ctypes
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp._ggml import libggml, libggml_base_path

from mtmd.errors import CheckpointError, Error
from mtmd.generation.backends.interface import BackendOptions

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_logger = logging.getLogger("mtmd.llama")
_errors: deque[str] = deque(maxlen=16)
_CLOSE_TIMEOUT_SECONDS = 5  # on timeout the process exits without freeing, which is safer


def _handle_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    if level == _ERROR_LEVEL and line:
        _errors.append(line)


_log_callback = llama_cpp.llama_log_callback(_handle_log)


def capture_log() -> None:
    """Redirect llama.cpp's log, which would flood stderr, to the `mtmd.llama` logger at debug level."""
    _errors.clear()
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p(0))


def get_first_error() -> str:
    """Return the first error since the log was captured. Later ones only report that callers failed too."""
    return " ".join(_errors[0].split()) if _errors else "no error was logged"


class ModelLifetime:
    """A reference count that keeps the model from being freed at exit while a daemon thread uses it."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._reference_count = 0
        self._is_closed = False

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._condition:
            if self._is_closed:
                raise Error("the text model has been freed, because the process is exiting")
            self._reference_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._reference_count -= 1
                self._condition.notify_all()

    def close(self, free: Callable[[], None]) -> None:
        with self._condition:
            self._is_closed = True
            if self._condition.wait_for(lambda: not self._reference_count, _CLOSE_TIMEOUT_SECONDS):
                free()


class _TensorOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`, for which llama-cpp-python has no binding."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def build_model_params(options: BackendOptions) -> Any:
    """Return `llama_model_params`. It owns the arrays that it points to, so it must outlive the model."""
    params: Any = llama_cpp.llama_model_default_params()
    if options.gpu_layers is not None:
        params.n_gpu_layers = options.gpu_layers
    if options.load_mode is not None:
        mode = options.load_mode.replace("+", "_").replace("dio", "direct_io")
        params.load_mode = getattr(llama_cpp.llama_cpp, f"LLAMA_LOAD_MODE_{mode.upper()}")
    if options.split_mode is not None:
        params.split_mode = getattr(llama_cpp.llama_cpp, f"LLAMA_SPLIT_MODE_{options.split_mode.upper()}")
    if options.main_gpu is not None:
        params.main_gpu = options.main_gpu
    if options.tensor_split:
        if len(options.tensor_split) > (max_devices := llama_cpp.llama_max_devices()):
            raise CheckpointError(
                f"tensor_split has {len(options.tensor_split)} values, but the maximum is {max_devices}"
            )
        params.tensor_split = (ctypes.c_float * max_devices)(*options.tensor_split)
    if options.tensor_overrides:
        buffer_types = _get_buffer_types()
        overrides = (_TensorOverride * (len(options.tensor_overrides) + 1))()  # null-terminated
        for index, (pattern, name) in enumerate(options.tensor_overrides.items()):
            if name not in buffer_types:
                raise CheckpointError(
                    f"unknown buffer type {name!r} for {pattern!r}; available: {', '.join(buffer_types)}"
                )
            overrides[index] = _TensorOverride(pattern.encode(errors="replace"), buffer_types[name])
        params.owned_overrides = overrides  # a void pointer does not keep its target alive
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    return params


def _get_buffer_types() -> dict[str, int]:
    """Return each device's buffer type by its name, such as CPU or CUDA0."""
    base, pointer = load_shared_library("ggml-base", libggml_base_path), ctypes.c_void_p
    count_devices = ctypes.CFUNCTYPE(ctypes.c_size_t)(("ggml_backend_dev_count", libggml))
    get_device = ctypes.CFUNCTYPE(pointer, ctypes.c_size_t)(("ggml_backend_dev_get", libggml))
    get_buffer_type = ctypes.CFUNCTYPE(pointer, pointer)(("ggml_backend_dev_buffer_type", base))
    get_name = ctypes.CFUNCTYPE(ctypes.c_char_p, pointer)(("ggml_backend_buft_name", base))
    buffer_types = (get_buffer_type(get_device(index)) for index in range(count_devices()))
    return {get_name(buffer_type).decode(): buffer_type for buffer_type in buffer_types if buffer_type}

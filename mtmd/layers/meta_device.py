"""Builds modules without allocating or initializing their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from torch.overrides import TorchFunctionMode


class _SkipInit(TorchFunctionMode):
    """Skips `nn.init`, whose meta kernels import SymPy."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def init_empty_weights() -> Iterator[None]:
    with torch.device("meta"), _SkipInit():
        yield

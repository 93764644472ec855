"""Run-time adjustments to transformers: suppressed logging and packed linear layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.utils import logging

from mtmd.kernels.torch_linear import PackedLinear, onednn_can_pack

# transformers only calls these layers, whereas it reads the weights of some others directly.
_PACKABLE_NAMES = (
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "lm_head",
    "head",
)
_MAX_TIED_HEAD_BYTES = 2**28  # for a head tied to the embeddings, since packing it makes a second copy


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress transformers' warnings, which would list the tower's tensors as unexpected, among others."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def hide_progress() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


class _PackedLayer(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._linear = PackedLinear(layer.weight.detach(), layer.bias, None)
        self.weight = layer.weight.new_empty(0)  # some models read its dtype and device

    def forward(self, x: Tensor) -> Tensor:
        return self._linear.matmul(x)


@torch.no_grad()
def pack_linear_layers(model: nn.Module, embeddings: Tensor) -> None:
    """Pack weights for oneDNN: on a CPU, the default float32 matmul takes twice as long in a decode step."""
    if embeddings.dtype != torch.float32 or not onednn_can_pack(embeddings.device, embeddings.dtype):
        return
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        for name in _PACKABLE_NAMES:
            layer = getattr(parent, name, None)
            if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32:
                continue
            if layer.weight is not embeddings or embeddings.nbytes <= _MAX_TIED_HEAD_BYTES:
                setattr(parent, name, _PackedLayer(layer))

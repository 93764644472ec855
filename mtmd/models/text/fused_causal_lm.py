"""The causal language model on the C kernels: one call a step, in which no token depends on its batch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtmd.errors import CheckpointError
from mtmd.kernels import _native
from mtmd.kernels.interface import MinPrecision
from mtmd.kernels.native import Workspace, allocate_aligned, as_array, describe_layer, pack_weights
from mtmd.layers.attention import Rotary
from mtmd.layers.config import BlockConfig
from mtmd.models.text.weights import DecoderWeights

_LINEAR_NAMES = ("attn.qkv",), ("attn.proj",), ("mlp.gate", "mlp.up"), ("mlp.down",)


def validate_kernel_limits(block: BlockConfig) -> None:
    if block.head_size > (limit := _native.MOST_HEAD_SIZE) or block.head_size % 4:
        raise CheckpointError(f"head_size={block.head_size} must be a multiple of 4 and at most {limit}")
    if (width := max(block.width, block.ffn_width, block.heads * block.head_size)) > _native.MOST_INPUTS:
        raise CheckpointError(f"a linear layer has {width} inputs, and the limit is {_native.MOST_INPUTS}")


class FusedDecoder:
    """A `Decoder` with packed weights. It can run once every one of `get_loading_steps` has been called."""

    def __init__(self, weights: DecoderWeights, isa: str, *, int8: bool) -> None:
        self._weights, self._isa, self._scratch = weights, isa, Workspace()
        config, block, is_bfloat16 = weights.config, weights.config.block, weights.are_bfloat16
        precision: MinPrecision = "int8" if int8 else "int16"
        self._layers = qkv, proj, up, down = [
            describe_layer(
                weights.shapes[f"blocks.0.{name}.weight"], "swiglu" if gated else None, precision, is_bfloat16
            )
            for name, *gated in _LINEAR_NAMES
        ]
        # The head is up to a third of a small model, so it is screened in int8 and the best are rescored.
        self._head_weight = weights.head if weights.head.dtype == torch.bfloat16 else weights.head.float()
        self._head = describe_layer(weights.head.shape, None, "int8", weights.head.dtype == torch.bfloat16)
        sizes = config.num_layers, block.heads, block.kv_heads, block.head_size
        self._shape = *sizes, block.eps, qkv, proj, up, down, self._head
        self.page_bytes = _native.decoder_bytes(isa, self._shape, 1, 1)[0]

        # One array for each linear layer of all blocks is large enough to get huge pages.
        *layer_sizes, head_size = (
            _native.layer_bytes(isa, each, 1)[0] for each in (*self._layers, self._head)
        )
        self._packed = [
            *(allocate_aligned(size * config.num_layers) for size in layer_sizes),
            allocate_aligned(head_size),
        ]
        self._norms = self._stack_weights(("norm1", "norm2"), "norm")
        self._qk_norms = self._stack_weights(("attn.q_norm", "attn.k_norm")) if block.qk_norm else None

    def get_loading_steps(self) -> list[Callable[[int], None]]:
        """Each step takes a thread count, and may be repeated."""
        return [
            self._pack_head,
            *(partial(self._pack_block, i) for i in range(self._weights.config.num_layers)),
        ]

    def __call__(
        self,
        x: Tensor,
        deepstack: Tensor,
        rotary: Rotary,
        pages: Tensor,
        spans: Sequence[tuple[list[int], int, int]],
        output_indexes: list[int],
    ) -> Tensor:
        """Like `Decoder.forward`, but it overwrites `x`. A span is a block table, a start and a length."""
        thread_count = torch.get_num_threads()
        logits = torch.empty(len(output_indexes), len(self._head_weight), dtype=torch.float32)
        _native.decode(
            self._isa,
            self._shape,
            (*self._packed, self._norms, self._qk_norms, as_array(self._head_weight)),
            x.numpy(),
            deepstack.flatten(0, 1).numpy() if len(deepstack) else None,
            (rotary.cos.numpy(), rotary.sin.numpy()),
            pages.numpy().reshape(-1),
            [(np.array(table, np.int64), start, length) for table, start, length in spans],
            (np.array(output_indexes, np.int64), logits.numpy()) if output_indexes else (None, None),
            self._scratch.reserve(_native.decoder_bytes(self._isa, self._shape, len(x), thread_count)[1]),
            thread_count,
        )
        return logits

    def _pack_head(self, thread_count: int) -> None:
        """It reads a separate mapping, so that only the rows that are rescored stay in memory."""
        weight = self._weights.map_head()
        pack_weights(self._isa, self._head, self._packed[-1], weight, None, self._scratch, thread_count)

    def _pack_block(self, index: int, thread_count: int) -> None:
        weights = self._weights
        for names, layer, packed in zip(_LINEAR_NAMES, self._layers, self._packed, strict=False):
            weight = torch.cat([weights.read(f"blocks.{index}.{name}.weight") for name in names])
            bias = None
            if f"blocks.{index}.{names[0]}.bias" in weights.shapes:
                bias = torch.cat([weights.read(f"blocks.{index}.{name}.bias").float() for name in names])
            target = packed.reshape(weights.config.num_layers, -1)[index]
            pack_weights(self._isa, layer, target, weight, bias, self._scratch, thread_count)

    def _stack_weights(self, block_names: Sequence[str], *final_names: str) -> NDArray[np.float32]:
        names = [f"blocks.{i}.{name}" for i in range(self._weights.config.num_layers) for name in block_names]
        return np.stack([self._weights.read(f"{n}.weight").float().numpy() for n in (*names, *final_names)])

"""The fused model: a block is five in-place kernels, over buffers that all blocks share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from mtmd.devices import current
from mtmd.encoding.batching import batch_by_patches
from mtmd.encoding.packer import WeightPacker
from mtmd.kernels.interface import HeadLayout, Kernels
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import AfterBlock, Block, Stack
from mtmd.layers.config import BlockConfig
from mtmd.models.vision.features import Features, compute_features, resolve_layers
from mtmd.models.vision.vision_model import VisionModel
from mtmd.preprocess.batch import Batch, pack_frames
from mtmd.preprocess.patches import Patches

# The settings that `FusedBlock` supports. A block that sets any other runs as an `UnfusedBlock`.
_FUSED_SIZES = "width", "ffn_width", "heads", "kv_heads", "head_size", "norm", "eps", "activation"
_FUSED_OPTIONS = "qkv_bias", "query_value_bias", "proj_bias", "mlp_bias", "sinks", "layer_scale"
_FUSED_NORMS, _FUSED_ACTIVATIONS = ("rms", "layer"), ("swiglu", "gelu", "gelu_tanh", "quick_gelu")


class BatchLimits(NamedTuple):
    """Batch and chunk sizes for one type of device."""

    batch_patches: int
    """A batch of this many patches saturates the device, and a larger one only uses more memory."""
    mlp_tokens: int = 2**31
    """On a CPU, the hidden values of this many tokens stay in the cache between the two GEMMs."""
    unfused_tokens: int = 2**31
    """The same for an `UnfusedBlock`, which keeps several float32 copies."""
    projector_tokens: int = 2**31
    width_alignment: int = 1
    """GPU GEMMs are slow on unaligned widths, such as Qwen's 3,420."""


def get_batch_limits(device: torch.device) -> BatchLimits:
    if device.type == "cpu":
        return BatchLimits(batch_patches=1024, mlp_tokens=1024, unfused_tokens=384, projector_tokens=1024)
    return BatchLimits(batch_patches=16384, width_alignment=128)


@contextmanager
def inference_context(device: torch.device) -> Iterator[None]:
    """Disable gradients and autocast, and make `device` current."""
    # A caller's autocast would put activations in float16, which they overflow.
    with torch.no_grad(), torch.autocast(device.type, enabled=False), current(device):
        yield


def _is_fusable(block: Block) -> bool:
    supported = BlockConfig(**{name: getattr(block.config, name) for name in _FUSED_SIZES + _FUSED_OPTIONS})
    has_kernels = supported.norm in _FUSED_NORMS and supported.activation in _FUSED_ACTIVATIONS
    return type(block) is Block and block.config == supported and has_kernels


def _get_hidden_padding(config: BlockConfig, kernels: Kernels) -> int:
    return -config.ffn_width % get_batch_limits(kernels.device).width_alignment


class Buffers(NamedTuple):
    """The activation buffers that all blocks share for one batch."""

    qkv: Tensor
    attended: Tensor
    hidden: Tensor

    @classmethod
    def allocate(cls, token_count: int, config: BlockConfig, kernels: Kernels) -> "Buffers":
        empty = partial(torch.empty, dtype=kernels.dtype, device=kernels.device)
        mlp_tokens = min(token_count, get_batch_limits(kernels.device).mlp_tokens)
        hidden = empty(mlp_tokens, config.ffn_width + _get_hidden_padding(config, kernels))
        qkv = empty(token_count, config.qkv_width)
        return cls(qkv, empty(token_count, config.heads * config.head_size), hidden)


class FusedBlock:
    """A `Block` with its norms, activation and residual sums inside the GEMMs, and RoPE inside attention."""

    def __init__(self, block: Block, packer: WeightPacker) -> None:
        config, attn, mlp = block.config, block.attn, block.mlp
        padding = _get_hidden_padding(config, packer.kernels)
        self.norm1 = packer.pack_norm(block.norm1, config.eps)
        bias = None
        if attn.q_bias is not None and attn.v_bias is not None:
            values = packer.load_float32(attn.v_bias)
            bias = torch.cat([packer.load_float32(attn.q_bias), torch.zeros_like(values), values])
        self.qkv = packer.pack_linear(attn.qkv, bias=bias)
        self.sinks = packer.load_optional(attn.sinks)
        scale1, scale2 = (getattr(scale, "weight", None) for scale in (block.scale1, block.scale2))
        self.proj = packer.pack_linear(attn.proj, scale=scale1)
        self.norm2 = packer.pack_norm(block.norm2, config.eps)
        up_layers = (mlp.up,) if mlp.gate is None else (mlp.gate, mlp.up)
        self.up = packer.pack_linear(*up_layers, activation=config.activation, pad_outputs=padding)
        self.down = packer.pack_linear(mlp.down, pad_inputs=padding, scale=scale2)

    def update(self, x: Tensor, attend: Callable[[Tensor | None], Tensor], buffers: Buffers) -> None:
        """Add the block's two branches to `x`. `attend` takes the sinks, and reads `buffers.qkv`."""
        self.qkv(x, norm=self.norm1, out=buffers.qkv)
        self.proj.add_to(x, attend(self.sinks))
        for chunk in x.split(len(buffers.hidden)):
            self.down.add_to(chunk, self.up(chunk, norm=self.norm2, out=buffers.hidden[: len(chunk)]))


class UnfusedBlock:
    """A `Block` that runs its own modules, with its linear layers and attention on the kernels.

    The parts before and after attention run on chunks of tokens that stay in the CPU's cache.
    """

    def __init__(self, block: Block, packer: WeightPacker) -> None:
        self.block = packer.pack_module(block)
        self.chunk_size = get_batch_limits(packer.kernels.device).unfused_tokens

    def update(self, x: Tensor, attend: Callable[[Tensor | None], Tensor], buffers: Buffers) -> None:
        chunks = x.split(self.chunk_size)
        for chunk, qkv in zip(chunks, buffers.qkv.split(self.chunk_size), strict=True):
            qkv.copy_(torch.cat(self.block.project_qkv(chunk), dim=1).flatten(1))
        for chunk, attended in zip(chunks, attend(self.block.attn.sinks).split(self.chunk_size), strict=True):
            chunk.copy_(self.block.add_branches(chunk, self.block.attn.proj(attended.float())))


class FusedStack(nn.Module):
    """A `Stack` that overwrites its input, which is float32 at any matmul precision."""

    def __init__(self, stack: Stack, packer: WeightPacker) -> None:
        super().__init__()
        blocks = cast(Sequence[Block], stack)
        self.config, self.kernels = blocks[0].config, packer.kernels
        self.blocks = [(FusedBlock if _is_fusable(b) else UnfusedBlock)(b, packer) for b in blocks]

    def forward(
        self,
        x: Tensor,
        block_metadata: Mapping[int, AttentionMetadata],
        rotary: Rotary | None,
        after_block: AfterBlock | None = None,
    ) -> Tensor:
        buffers = Buffers.allocate(len(x), self.config, self.kernels)
        heads = HeadLayout(self.config.heads, self.config.kv_heads, self.config.head_size)
        for index, metadata in block_metadata.items():
            attend = partial(self.kernels.attend, buffers.qkv, heads, metadata, rotary, out=buffers.attended)
            self.blocks[index].update(x, attend, buffers)
            x = after_block(index, x) if after_block else x
        return x


class EncoderRunner:
    """A `VisionModel` for inference. It keeps no state between batches, so it is thread-safe."""

    def __init__(self, model: VisionModel, packer: WeightPacker) -> None:
        self.config, self.kernels = model.config, packer.kernels
        self.limits = get_batch_limits(self.kernels.device)
        stack = model.tower.blocks  # a subclass keeps its own attention, over packed linear layers
        is_fusable = type(stack) is Stack and len(stack) > 0
        self.model = packer.pack_module(model, {stack: FusedStack(stack, packer)} if is_fusable else {})

    def iter_batches(self, frames: Iterable[Patches]) -> Iterator[Batch]:
        batches = batch_by_patches(frames, lambda frame: len(frame.pixels), self.limits.batch_patches)
        return (pack_frames(batch.items, self.config, self.kernels.device) for batch in batches)

    def extract_features(self, frames: Iterable[Patches], layers: object, device: torch.device) -> Features:
        """Return the tower's output for frames of one size, on `device`."""
        indices = resolve_layers(layers, self.config)
        with inference_context(self.kernels.device):
            return compute_features(
                self.model.tower, self.iter_batches(frames), indices, lambda x: x.to(device)
            )

    def __call__(self, frames: Sequence[Patches], on_block: Callable[[], object] = lambda: None) -> Tensor:
        """Return the frames' tokens concatenated, in float32. On a GPU this only queues the work."""
        with inference_context(self.kernels.device):
            batch = pack_frames(frames, self.config, self.kernels.device)
            last_state, hidden_states = self.model.tower(batch, self.config.head.tapped_blocks, on_block)
            return self.model.project(batch, last_state, hidden_states, self.limits.projector_tokens)

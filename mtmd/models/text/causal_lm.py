"""The causal language model in plain PyTorch: the towers' blocks, with causal attention over a KV cache."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mtmd.layers.attention import Rotary, UpdateCache
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Block, build_norm, self_attention
from mtmd.models.text.config import DecoderConfig


class Decoder(nn.Module):
    """From embeddings to logits. The token embedding table stays outside, mapped from its file."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config.block) for _ in range(config.num_layers))
        self.norm = build_norm(config.block)
        self.head = nn.Linear(config.block.width, config.vocab_size, bias=False)

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        deepstack: Tensor,
        rotary: Rotary,
        metadata: AttentionMetadata,
        caches: Sequence[UpdateCache],
        output_indexes: list[int],
    ) -> Tensor:
        """Return the logits of the tokens at `output_indexes`. `deepstack[i]` is added after block `i`."""
        for index, (block, cache) in enumerate(zip(self.blocks, caches, strict=True)):
            x = block(x, partial(self_attention, metadata, rotary, cache=cache))
            x = x + deepstack[index] if index < len(deepstack) else x
        return self.head(self.norm(x[output_indexes]))

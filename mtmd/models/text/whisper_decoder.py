"""Whisper's decoder: the shared blocks, with cross-attention to the encoder between their two branches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import MOST_BLOCKS, Config, Mode
from mtmd.encoding.packer import WeightPacker
from mtmd.kernels.interface import Kernels
from mtmd.layers.attention import UpdateCache, full_attention
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Block, build_norm, self_attention
from mtmd.layers.config import BlockConfig
from mtmd.layers.meta_device import init_empty_weights
from mtmd.models.families.whisper import map_block_tensors

_ROOT = "model.decoder"
_WEIGHTS = WeightMap(
    map_block_tensors("text", _ROOT)
    | {
        "text.table": TensorMapping(f"{_ROOT}.embed_tokens.weight"),
        "text.head": TensorMapping(f"{_ROOT}.embed_tokens"),
        "text.positions": TensorMapping(f"{_ROOT}.embed_positions.weight"),
        "text.blocks.{}.cross.norm": TensorMapping(f"{_ROOT}.layers.{{}}.encoder_attn_layer_norm"),
        **{
            f"text.blocks.{{}}.cross.{part}": TensorMapping(f"{_ROOT}.layers.{{}}.encoder_attn.{part}_proj")
            for part in ("q", "k", "v", "out")
        },
    },
    aliases=(("model.", ""),),
)


class CrossAttention(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.head_count, self.norm = config.heads, build_norm(config)
        self.q, self.k, self.v, self.out = (nn.Linear(config.width, config.width, p != "k") for p in "qkvo")

    def store_kv(self, encoder_output: Tensor, kv: Tensor) -> None:
        """Write the keys and the values to `kv`, which is [2, heads, frames, head size]."""
        for target, layer in zip(kv, (self.k, self.v), strict=True):
            target.copy_(rearrange(layer(encoder_output), "n (head d) -> head n d", head=self.head_count))

    def forward(self, x: Tensor, seq_lens: Sequence[int], kvs: Sequence[Tensor]) -> Tensor:
        queries = self.q(self.norm(x)).unflatten(1, (self.head_count, -1)).split(list(seq_lens))
        outputs = [full_attention(q, *kv.transpose(1, 2)) for q, kv in zip(queries, kvs, strict=True)]
        return self.out(torch.cat(outputs).flatten(1))


class WhisperDecoder(nn.Module):
    def __init__(self, config: BlockConfig, num_layers: int, vocab_size: int, context: int) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Parameter(torch.zeros(vocab_size, config.width))
        self.positions = nn.Parameter(torch.zeros(context, config.width))
        self.blocks: Any = nn.ModuleList(Block(config) for _ in range(num_layers))
        for block in self.blocks:
            block.cross = CrossAttention(config)
        self.norm, self.head = build_norm(config), nn.Linear(config.width, vocab_size, bias=False)

    def forward(
        self,
        token_ids: list[int],
        positions: list[int],
        metadata: AttentionMetadata,
        self_attention_kv: Sequence[UpdateCache],
        cross_attention_kv: Sequence[Tensor],
        output_indexes: list[int],
    ) -> Tensor:
        """Return the logits at `output_indexes`. The first KV is by layer, and the second by sequence."""
        x = self.table[token_ids] + self.positions[positions]
        for index, (block, cache) in enumerate(zip(self.blocks, self_attention_kv, strict=True)):
            x = x + block.attn(block.norm1(x), partial(self_attention, metadata, None, cache=cache))
            x = block.add_branches(
                x, block.cross(x, metadata.seq_lens, [kv[index] for kv in cross_attention_kv])
            )
        return self.head(self.norm(x[output_indexes])) if output_indexes else x[:0]


def load_decoder(checkpoint: Checkpoint, encoder: Config, kernels: Kernels) -> WhisperDecoder:
    """Return the decoder with packed linear layers."""
    settings = checkpoint.settings
    head_count = settings.get_count("decoder_attention_heads", default=6)
    config = replace(
        encoder.tower.block(Mode.FULL),
        ffn_width=settings.get_count("decoder_ffn_dim", default=1536),
        heads=head_count,
        kv_heads=head_count,
        head_size=encoder.tower.width // head_count,
    )
    with init_empty_weights():
        decoder = WhisperDecoder(
            config,
            settings.get_count("decoder_layers", default=4, max_value=MOST_BLOCKS),
            settings.get_count("vocab_size", default=51865),
            settings.get_count("max_target_positions", default=448),
        )
    root = nn.ModuleDict({"text": decoder})
    shapes = {name: tuple(parameter.shape) for name, parameter in root.named_parameters()}
    _WEIGHTS.validate(checkpoint, shapes, [name for name in checkpoint.names if "decoder." in name])
    packer = WeightPacker(root, lambda name: _WEIGHTS.read(checkpoint, name, shapes[name]), kernels, {})
    return packer.pack_module(decoder)

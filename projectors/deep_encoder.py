"""DeepSeek-OCR's projectors: convolutions merge SAM's patches 4 x 4, and a second transformer follows."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, ProjectorConfig
from mtmd.errors import MediaError
from mtmd.layers.attention import Rotary, apply_rope
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Attention, Block, Stack, build_norm
from mtmd.layers.config import BlockConfig
from mtmd.layers.vision_rope import Rope2d
from mtmd.types import Grid, Segment

_QUERY_COUNTS = 144, 256  # a tile's and the overview's


@dataclass(frozen=True, kw_only=True)
class DeepEncoderHead(ProjectorConfig):
    reads_frames = True
    neck_width: int
    halved_width: int
    reader_width: int
    reader_ffn_width: int
    reader_depth: int
    reader_heads: int

    def block(self, **rest: Any) -> BlockConfig:
        width, heads = self.reader_width, self.reader_heads
        return BlockConfig(
            width=width, ffn_width=self.reader_ffn_width, heads=heads, head_size=width // heads, **rest
        )


@dataclass(frozen=True, kw_only=True)
class ClipReaderHead(DeepEncoderHead):
    reader_table: int
    """The side of its table of positions."""

    def build(self, config: Config) -> nn.Module:
        return ClipReader(config, self)


@dataclass(frozen=True, kw_only=True)
class QueryReaderHead(DeepEncoderHead):
    reader_kv_heads: int
    reader_rotary_base: float

    def build(self, config: Config) -> nn.Module:
        return QueryReader(config, self)


class DeepEncoder(nn.Module):
    def __init__(self, config: Config, head: DeepEncoderHead, block: BlockConfig, read_width: int) -> None:
        super().__init__()
        width, eps = head.neck_width, config.tower.eps
        self.narrow = nn.Conv2d(config.tower.width, width, 1, bias=False)
        self.norm1 = nn.LayerNorm(width, eps)
        self.smooth = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.LayerNorm(width, eps)
        self.halve1 = nn.Conv2d(width, head.halved_width, 3, stride=2, padding=1, bias=False)
        self.halve2 = nn.Conv2d(head.halved_width, block.width, 3, stride=2, padding=1, bias=False)
        self.blocks = Stack(Block(block) for _ in range(head.reader_depth))
        self.norm = build_norm(block)
        self.separator = nn.Parameter(torch.zeros(head.out_width))
        self.down = nn.Linear(read_width, head.out_width)

    def forward(self, x: Tensor, frames: Sequence[Segment]) -> Tensor:
        return self.down(self.states(x, [frame.grid for frame in frames]))

    def states(self, x: Tensor, grids: Sequence[Grid]) -> Tensor:
        frames = zip(x.split([grid.rows * grid.cols for grid in grids]), grids, strict=True)
        return torch.cat([self.read(self._compressed(frame, grid)) for frame, grid in frames])

    @abstractmethod
    def read(self, grid: Tensor) -> Tensor:
        """Turn [rows, cols, width] into a row for each token."""

    def _compressed(self, x: Tensor, grid: Grid) -> Tensor:
        x = rearrange(x, "(row col dy dx) d -> (row dy) (col dx) d", col=grid.cols // 4, dy=4, dx=4)
        for conv, norm in ((self.narrow, self.norm1), (self.smooth, self.norm2)):
            x = norm(conv(x.permute(2, 0, 1)).permute(1, 2, 0).contiguous())
        return self.halve2(self.halve1(x.permute(2, 0, 1))).permute(1, 2, 0).contiguous()


class ClipReader(DeepEncoder):
    """The first version's: CLIP's blocks, whose output is joined with their input."""

    def __init__(self, config: Config, head: ClipReaderHead) -> None:
        block = head.block(kv_heads=head.reader_heads, norm="layer", eps=1e-5, activation="quick_gelu")
        super().__init__(config, head, block, 2 * block.width)
        self.side = head.reader_table
        self.class_token = nn.Parameter(torch.zeros(block.width))
        self.row_end = nn.Parameter(torch.zeros(head.out_width))
        self.positions = nn.Parameter(torch.zeros(1 + self.side**2, block.width))

    def read(self, grid: Tensor) -> Tensor:
        table = rearrange(self.positions[1:], "(row col) d -> 1 d row col", row=self.side)
        table = functional.interpolate(table.float(), grid.shape[:2], mode="bicubic", antialias=True)
        positions = torch.cat(
            [self.positions[:1], rearrange(table, "1 d row col -> (row col) d").to(self.positions)]
        )
        x = self.norm(torch.cat([self.class_token[None], rows := grid.flatten(0, 1)]) + positions)
        x = self.blocks(
            x, dict.fromkeys(range(len(self.blocks)), AttentionMetadata.full([len(x)], x.device)), None
        )
        return torch.cat([x[1:], rows], dim=1)

    def marks(self) -> Tensor:
        return torch.stack([self.separator, self.row_end, self.separator])


class QueryReader(DeepEncoder):
    """The second version's: a Qwen2, in which causal learned queries follow the picture."""

    def __init__(self, config: Config, head: QueryReaderHead) -> None:
        block = head.block(
            kv_heads=head.reader_kv_heads,
            norm="rms",
            eps=1e-6,
            activation="swiglu",
            proj_bias=False,
            mlp_bias=False,
        )
        super().__init__(config, head, block, block.width)
        self.rope, self.pairs = Rope2d(rotary_base=head.reader_rotary_base), block.head_size // 2
        self.tile_queries, self.overview_queries = (
            nn.Parameter(torch.zeros(n, block.width)) for n in _QUERY_COUNTS
        )

    def read(self, grid: Tensor) -> Tensor:
        if (count := grid.shape[0] * grid.shape[1]) not in _QUERY_COUNTS:
            raise MediaError(f"this model has queries for frames of 144 and 256 tokens, and none for {count}")
        queries = self.tile_queries if count == len(self.tile_queries) else self.overview_queries
        x, places = torch.cat([grid.flatten(0, 1), queries]), torch.arange(2 * count, device=grid.device)
        angles = self.rope.compute_angles(places[:, None], (), self.pairs)
        attend = partial(
            _with_a_prefix, Rotary(angles.cos(), angles.sin()), places <= places[:, None].clamp(count - 1)
        )
        for block in self.blocks:
            x = block(x, attend)
        return self.norm(x[count:])

    def marks(self) -> Tensor:
        return self.separator.expand(3, -1)


def _with_a_prefix(rotary: Rotary, mask: Tensor, layer: Attention, x: Tensor) -> Tensor:
    q, k, v = layer.project_qkv(x)
    q, k, v = (part.transpose(0, 1)[None] for part in (apply_rope(q, rotary), apply_rope(k, rotary), v))
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return rearrange(mixed, "1 head n d -> n (head d)")

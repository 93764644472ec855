"""MiMo's head for sound: rows are rounded to codes, and a small transformer reads each four as one token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, ProjectorConfig
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Block, Stack, build_norm
from mtmd.layers.config import BlockConfig
from mtmd.layers.vision_rope import Rope1d
from mtmd.models.vision.stems import TimeConv
from mtmd.settings import build_setting_error
from mtmd.types import Sound

GROUP = 4


@dataclass(frozen=True, kw_only=True)
class CodesHead(ProjectorConfig):
    reads_frames = True
    codebook_sizes: tuple[int, ...]
    table_rows: int
    group_depth: int
    group_width: int
    group_ffn_width: int
    group_heads: int
    group_eps: float = 1e-6
    group_rotary_base: float
    projector_width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.codebook_sizes
        if not (
            isinstance(sizes, tuple)
            and sizes
            and all(type(n) is int and 0 < n <= self.table_rows for n in sizes)
        ):
            raise build_setting_error("codebook_sizes", f"a list of counts up to {self.table_rows}", sizes)

    def build(self, config: Config) -> nn.Module:
        return Codes(self, config.tower.width, config.tower.eps)


class Codes(nn.Module):
    def __init__(self, head: CodesHead, width: int, eps: float) -> None:
        super().__init__()
        self.sizes, self.rope = head.codebook_sizes, Rope1d(rotary_base=head.group_rotary_base)
        self.halve, self.halve_norm = TimeConv(width, width, 2, bias=False), nn.LayerNorm(width, eps)
        self.codebooks = nn.Parameter(torch.zeros(len(self.sizes), max(self.sizes), width))
        self.tables = nn.Parameter(torch.zeros(len(self.sizes), head.table_rows, head.group_width))
        self.block = BlockConfig(
            width=head.group_width,
            ffn_width=head.group_ffn_width,
            heads=head.group_heads,
            kv_heads=head.group_heads,
            head_size=head.group_width // head.group_heads,
            norm="rms",
            eps=head.group_eps,
            activation="swiglu",
            proj_bias=False,
            mlp_bias=False,
        )
        self.blocks = Stack(Block(self.block) for _ in range(head.group_depth))
        self.norm = build_norm(self.block)
        self.up = nn.Linear(GROUP * head.group_width, head.projector_width, bias=False)
        self.down = nn.Linear(head.projector_width, head.out_width, bias=False)

    def forward(self, x: Tensor, windows: Sequence[Sound]) -> Tensor:
        x = torch.cat([self._looked_up(rows) for rows in x.split([window.rows for window in windows])])
        places = torch.arange(len(x), device=x.device) % GROUP
        angles = self.rope.compute_angles(places[:, None], (), self.block.head_size // 2)
        reach = AttentionMetadata.full([GROUP] * (len(x) // GROUP), x.device)
        x = self.blocks(x, dict.fromkeys(range(len(self.blocks)), reach), Rotary(angles.cos(), angles.sin()))
        return self.down(functional.gelu(self.up(self.norm(x).unflatten(0, (-1, GROUP)).flatten(1))))

    def _looked_up(self, x: Tensor) -> Tensor:
        """Residual vector quantisation. The last row's codes fill the last group."""
        pairs = functional.pad(x, (0, 0, 0, len(x) % 2)).unfold(0, 2, 2)
        rest, found = self.halve_norm(functional.gelu(self.halve(pairs))), []
        for size, codebook, table in zip(self.sizes, self.codebooks, self.tables, strict=True):
            codes = (codebook[:size].square().sum(1) - 2 * rest @ codebook[:size].T).argmin(1)
            rest = rest - codebook[codes]
            found.append(table[codes])
        sums = torch.stack(found).sum(0)
        return torch.cat([sums, sums[-1:].expand(-len(sums) % GROUP, -1)])

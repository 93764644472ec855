"""Heads that make one vector of a frame, for search. Their modules take rows, and the frames' lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from mtmd.config import Config, ProjectorConfig, TowerConfig
from mtmd.layers.attention import full_attention
from mtmd.layers.blocks import Mlp
from mtmd.types import Layout


class PoolingHead(ProjectorConfig):
    pool = "model"

    def join(self, module: nn.Module, rows: Tensor, layout: Layout) -> Tensor:
        """A video's vector is the mean of its frames'."""
        return rows.mean(0, keepdim=True)


class MeanHead(PoolingHead):
    """For a SigLIP tower that was saved without its own."""

    def build(self, config: Config) -> nn.Module:
        return Mean()


class Mean(nn.Module):
    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return torch.stack([frame.mean(0) for frame in x.split(lengths)])


class AttentionPoolHead(PoolingHead):
    def build(self, config: Config) -> nn.Module:
        return AttentionPool(config.tower)


class AttentionPool(nn.Module):
    """SigLIP's multi-head attention pooling (MAP): one learned query over a frame's patches, and an MLP."""

    def __init__(self, tower: TowerConfig) -> None:
        super().__init__()
        self.heads = tower.heads
        self.probe = nn.Parameter(torch.zeros(1, tower.width))
        self.q = nn.Linear(tower.width, tower.width)
        self.k = nn.Linear(tower.width, tower.width)
        self.v = nn.Linear(tower.width, tower.width)
        self.proj = nn.Linear(tower.width, tower.width)
        self.norm = nn.LayerNorm(tower.width, tower.eps)
        self.mlp = Mlp(tower)

    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        q, k, v = (
            rearrange(rows, "n (head d) -> n head d", head=self.heads)
            for rows in (self.q(self.probe), self.k(x), self.v(x))
        )
        frames = zip(k.split(lengths), v.split(lengths), strict=True)
        pooled = self.proj(torch.cat([full_attention(q, *frame) for frame in frames]).flatten(1))
        return pooled + self.mlp(self.norm(pooled))


@dataclass(frozen=True, kw_only=True)
class ClassTokenHead(PoolingHead):
    projects: bool
    """CLIP puts the token through a norm and a linear layer. DINOv2 takes it as it is."""
    norms_token: bool = False
    """A CLIP tower alone may have the norm, and no layer."""

    def build(self, config: Config) -> nn.Module:
        return ClassToken(config.tower, self)


class ClassToken(nn.Module):
    """Each frame's first row."""

    def __init__(self, tower: TowerConfig, head: ClassTokenHead) -> None:
        super().__init__()
        self.norm = (
            nn.LayerNorm(tower.width, tower.eps) if head.projects or head.norms_token else nn.Identity()
        )
        self.down = nn.Linear(tower.width, head.out_width, bias=False) if head.projects else nn.Identity()

    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return self.down(self.norm(torch.stack([frame[0] for frame in x.split(lengths)])))

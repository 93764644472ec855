"""The projectors that are little more than linear layers, such as LLaVA's two with a GELU between."""

from dataclasses import dataclass
from typing import cast

import torch
from einops import rearrange
from torch import Tensor, nn

from mtmd.config import Config, ProjectorConfig
from mtmd.types import Layout, StitchedTiles


@dataclass(frozen=True, kw_only=True)
class MlpHead(ProjectorConfig):
    """One MLP for each merge unit."""

    projector_bias: bool
    projector_width: int | None = None
    """The hidden layer's, where it is not the result's."""
    norms_units: bool = False
    """InternVL's LayerNorm over a unit's patches."""
    merger_eps: float | None = None
    """Where Mistral 3 first makes one patch of a unit: that of the RMSNorm before it."""
    ends_rows: bool = False
    """Whether it has a learned token to end the rows of `StitchedTiles`."""

    def build(self, config: Config) -> nn.Module:
        return UnitMlp(config, self)

    def join(self, module: nn.Module, rows: Tensor, layout: Layout) -> Tensor:
        if not isinstance(layout.main, StitchedTiles):
            return rows
        row_end = cast(Tensor, module.row_end).to(rows)
        return torch.cat([rows, row_end[None]])[layout.main.order]


@dataclass(frozen=True, kw_only=True)
class TwoMlpsHead(ProjectorConfig):
    """MiniMax's: an MLP for each patch, and then one for each merge unit."""

    projector_width: int

    def build(self, config: Config) -> nn.Module:
        return TwoMlps(config, self)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__()
        self.up = nn.Linear(inputs, hidden, bias=bias)
        self.act = nn.GELU()
        self.down = nn.Linear(hidden, outputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


class PatchMerger(nn.Module):
    def __init__(self, width: int, patches: int, eps: float) -> None:
        super().__init__()
        self.patches = patches
        self.norm = nn.RMSNorm(width, eps)
        self.down = nn.Linear(width * patches, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.to(self.norm.weight.dtype))  # under autocast the two may differ
        return self.down(rearrange(x, "(unit patch) d -> unit (d patch)", patch=self.patches))


class UnitMlp(nn.Module):
    def __init__(self, config: Config, head: MlpHead) -> None:
        super().__init__()
        width, patches, eps = config.tower.width, config.unit_patches, head.merger_eps
        self.merger = PatchMerger(width, patches, eps) if eps else nn.Identity()
        self.unit_width = width if eps else width * patches
        self.norm = nn.LayerNorm(self.unit_width) if head.norms_units else nn.Identity()
        hidden = head.projector_width or head.out_width
        self.mlp = Mlp(self.unit_width, hidden, head.out_width, bias=head.projector_bias)
        self.row_end = nn.Parameter(torch.zeros(head.out_width)) if head.ends_rows else None

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(self.merger(x).reshape(-1, self.unit_width)))


class TwoMlps(nn.Module):
    def __init__(self, config: Config, head: TwoMlpsHead) -> None:
        super().__init__()
        self.unit_width = head.out_width * config.unit_patches
        self.patches = Mlp(config.tower.width, head.projector_width, head.out_width)
        self.units = Mlp(self.unit_width, head.projector_width, head.out_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.units(self.patches(x).reshape(-1, self.unit_width))


class PixelShuffleHead(ProjectorConfig):
    """SmolVLM's connector: a pixel shuffle and one linear layer."""

    def build(self, config: Config) -> nn.Module:
        return PixelShuffle(config)


class PixelShuffle(nn.Module):
    """A merge unit's patches follow each other, so the shuffle is only a reshape."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.unit_width = config.tower.width * config.unit_patches
        self.down = nn.Linear(self.unit_width, config.head.out_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(x.reshape(-1, self.unit_width))

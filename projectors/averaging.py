"""Gemma's projector: the mean of each merge unit, an RMSNorm and one linear layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mtmd.config import Config, ProjectorConfig


@dataclass(frozen=True, kw_only=True)
class AveragingHead(ProjectorConfig):
    norm_weights: bool
    """Gemma 3's norm has them. Gemma 4's has none, and scales a mean by the root of the width."""
    standardises: bool = False
    """Whether each channel has a stored offset and factor, as in the larger Gemma 4."""

    def build(self, config: Config) -> nn.Module:
        return Averaging(config, self)


class Averaging(nn.Module):
    def __init__(self, config: Config, head: AveragingHead) -> None:
        super().__init__()
        width, self.unit_patches = config.tower.width, config.unit_patches
        self.gain = 1.0 if head.norm_weights or self.unit_patches == 1 else width**0.5
        self.offset = nn.Parameter(torch.zeros(width), requires_grad=False) if head.standardises else None
        self.factor = nn.Parameter(torch.ones(width), requires_grad=False) if head.standardises else None
        self.norm = nn.RMSNorm(width, config.tower.eps, elementwise_affine=head.norm_weights)
        self.down = nn.Linear(width, head.out_width, bias=False)

    def pooled(self, x: Tensor) -> Tensor:
        means = x.unflatten(0, (-1, self.unit_patches)).mean(1) * self.gain
        return means if self.offset is None or self.factor is None else (means - self.offset) * self.factor

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.norm(self.pooled(x)))

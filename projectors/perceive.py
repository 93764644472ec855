"""HunyuanOCR's projector: two convolutions and a linear layer between RMSNorms, with learned marks."""

import torch
from einops import rearrange
from torch import Tensor, nn

from mtmd.config import Config, ProjectorConfig
from mtmd.layers.blocks import RMSNorm
from mtmd.models.vision.stems import PatchConv


class PerceiveHead(ProjectorConfig):
    def build(self, config: Config) -> nn.Module:
        return Perceive(config)


class Perceive(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, out_width = config.tower.width, config.head.out_width
        self.side = config.preprocessing.merge_size
        self.norm1 = RMSNorm(width, config.tower.eps, bias=False)
        self.merge = PatchConv(width, 2 * width, (1, self.side, self.side))
        self.act = nn.GELU()
        self.up = PatchConv(2 * width, 4 * width, 1)
        self.down = nn.Linear(4 * width, out_width)
        self.norm2 = RMSNorm(out_width, config.tower.eps, bias=False)
        self.start, self.end = nn.Parameter(torch.zeros(out_width)), nn.Parameter(torch.zeros(out_width))
        self.row_end = nn.Parameter(torch.zeros(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        units = rearrange(self.norm1(x), "(unit patch) d -> unit (d patch)", patch=self.side**2)
        return self.norm2(self.down(self.up(self.act(self.merge(units))).flatten(1)))

    def marks(self) -> Tensor:
        return self.norm2(torch.cat([self.start[None], self.down(self.row_end[None]), self.end[None]]))

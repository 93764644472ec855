"""GLM-4V's projector: a convolution over each merge unit, a linear layer with a norm, and SwiGLU."""

from dataclasses import dataclass

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, ProjectorConfig
from mtmd.models.vision.stems import PatchConv


@dataclass(frozen=True, kw_only=True)
class GatedHead(ProjectorConfig):
    gated_width: int

    def build(self, config: Config) -> nn.Module:
        return GatedMerger(config, self)


class GatedMerger(nn.Module):
    def __init__(self, config: Config, head: GatedHead) -> None:
        super().__init__()
        width, side = head.out_width, config.preprocessing.merge_size
        self.unit_patches = config.unit_patches
        self.conv = PatchConv(config.tower.width, width, (1, side, side), stride=(1, side, side))
        self.proj = nn.Linear(width, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, head.gated_width, bias=False)
        self.up = nn.Linear(width, head.gated_width, bias=False)
        self.down = nn.Linear(head.gated_width, width, bias=False)

    def merged(self, x: Tensor) -> Tensor:
        return self.conv(rearrange(x, "(unit patch) d -> unit d patch", patch=self.unit_patches)).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.gelu(self.norm(self.proj(self.merged(x))))
        return self.down(functional.silu(self.gate(x)) * self.up(x))

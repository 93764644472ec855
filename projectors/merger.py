"""The patch merger of MiMo, Qwen and Kimi: a norm, a merge unit's patches side by side, and an MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mtmd.config import Config, ProjectorConfig
from mtmd.layers.blocks import create_norm
from mtmd.layers.config import NormKind
from mtmd.settings import build_setting_error


@dataclass(frozen=True, kw_only=True)
class MergerHead(ProjectorConfig):
    merger_norm: NormKind
    merger_norm_bias: bool
    merger_bias: bool
    merger_eps: float | None = None
    """Where it is not the tower's."""

    def build(self, config: Config) -> nn.Module:
        return Merger(config, self)


class UnitMergerHead(MergerHead):
    """MiniCPM-V's norm spans a merge unit."""

    def build(self, config: Config) -> nn.Module:
        return Merger(config, self, norms_units=True)


class Merger(nn.Module):
    """With `norms_units`, the norm spans a whole merge unit and not one patch."""

    def __init__(self, config: Config, head: MergerHead, *, norms_units: bool = False) -> None:
        super().__init__()
        self.unit_width = config.tower.width * config.unit_rows
        self.norm_width = self.unit_width if norms_units else config.tower.width
        self.norm = create_norm(
            head.merger_norm, self.norm_width, head.merger_eps or config.tower.eps, bias=head.merger_norm_bias
        )
        self.up = nn.Linear(self.unit_width, self.unit_width, bias=head.merger_bias)
        self.act = nn.GELU()
        self.down = nn.Linear(self.unit_width, head.out_width, bias=head.merger_bias)

    def forward(self, x: Tensor) -> Tensor:
        # A merge unit's patches follow each other, so merging is only a reshape.
        units = self.norm(x.reshape(-1, self.norm_width)).reshape(-1, self.unit_width)
        return self.down(self.act(self.up(units)))


@dataclass(frozen=True, kw_only=True)
class DeepStackHead(MergerHead):
    """Qwen3-VL's DeepStack: a merger for the last block and one for each of some earlier blocks."""

    inner_blocks: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        blocks = self.inner_blocks
        are_numbers = isinstance(blocks, tuple) and all(type(block) is int and block >= 0 for block in blocks)
        if not are_numbers or list(blocks) != sorted(set(blocks)):
            raise build_setting_error("inner_blocks", "a rising list of DeepStack's block numbers", blocks)

    @property
    def tapped_blocks(self) -> tuple[int, ...]:
        return self.inner_blocks

    def build(self, config: Config) -> nn.Module:
        return DeepStack(config, self)


class DeepStack(Merger):
    """A token's features stand side by side. The text model adds each further part to one of its layers."""

    def __init__(self, config: Config, head: DeepStackHead) -> None:
        super().__init__(config, head)
        self.deepstack = nn.ModuleList(Merger(config, head, norms_units=True) for _ in head.inner_blocks)

    def forward(self, x: Tensor, *tapped: Tensor) -> Tensor:
        further = (merger(state) for merger, state in zip(self.deepstack, tapped, strict=True))
        return torch.cat([super().forward(x), *further], dim=1)

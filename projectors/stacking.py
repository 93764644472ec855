"""The heads over Whisper's encoder. Each joins a few rows that follow each other into one token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, ProjectorConfig
from mtmd.layers.blocks import RMSNorm
from mtmd.types import Sound


@dataclass(frozen=True, kw_only=True)
class RowsHead(ProjectorConfig):
    """Whisper's own rows, as they are."""

    reads_frames = True
    rows_a_token: int = 1

    def build(self, config: Config) -> nn.Module:
        return Stacking(self.rows_a_token)


class Stacking(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def forward(self, x: Tensor, windows: Sequence[Sound]) -> Tensor:
        """Zeros fill a window's last token."""
        parts = zip(x.split([window.rows for window in windows]), windows, strict=True)
        filled = [functional.pad(rows, (0, 0, 0, w.window_tokens * self.rows - w.rows)) for rows, w in parts]
        return self.project(torch.cat(filled).unflatten(0, (-1, self.rows)))

    def project(self, x: Tensor) -> Tensor:
        """Turn [tokens, rows, width] into [tokens, embedding width]."""
        return x.flatten(1)


class MeanThenLinearHead(RowsHead):
    """Qwen2-Audio's, which has the encoder's last norm after its mean."""

    def build(self, config: Config) -> nn.Module:
        return MeanThenLinear(self, config)


class MeanThenLinear(Stacking):
    def __init__(self, head: RowsHead, config: Config) -> None:
        super().__init__(head.rows_a_token)
        self.norm = nn.LayerNorm(config.tower.width, config.tower.eps)
        self.down = nn.Linear(config.tower.width, head.out_width)

    def project(self, x: Tensor) -> Tensor:
        return self.down(self.norm(x.mean(1)))


@dataclass(frozen=True, kw_only=True)
class StackedMlpHead(RowsHead):
    """Voxtral's."""

    projector_width: int

    def build(self, config: Config) -> nn.Module:
        return StackedMlp(self, config.tower.width)


class StackedMlp(Stacking):
    def __init__(self, head: StackedMlpHead, width: int) -> None:
        super().__init__(head.rows_a_token)
        self.up = nn.Linear(self.rows * width, head.projector_width, bias=False)
        self.down = nn.Linear(head.projector_width, head.out_width, bias=False)

    def project(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(x.flatten(1))))


class StackedSwigluHead(StackedMlpHead):
    """Ultravox's."""

    def build(self, config: Config) -> nn.Module:
        return StackedSwiglu(self, config.tower.width)


class StackedSwiglu(Stacking):
    def __init__(self, head: StackedMlpHead, width: int) -> None:
        super().__init__(head.rows_a_token)
        self.norm1 = RMSNorm(self.rows * width, 1e-6, bias=False)
        self.up = nn.Linear(self.rows * width, head.projector_width, bias=False)
        self.norm2 = RMSNorm(head.projector_width // 2, 1e-6, bias=False)
        self.down = nn.Linear(head.projector_width // 2, head.out_width, bias=False)

    def project(self, x: Tensor) -> Tensor:
        values, gate = self.up(self.norm1(x.flatten(1))).chunk(2, dim=1)
        return self.down(self.norm2(values * functional.silu(gate)))

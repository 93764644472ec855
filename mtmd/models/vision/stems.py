"""The stems, which embed patches as tokens. Each stem's settings precede its module."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, Stem
from mtmd.devices import upload
from mtmd.layers.blocks import build_norm
from mtmd.preprocess.batch import Batch
from mtmd.preprocess.patches import Patches

TableResize = Literal[
    "bicubic",
    "bicubic_antialiased",
    "bilinear",
    "bilinear_antialiased",
    "bilinear_corner_to_corner",
    "bilinear_plus_a_tenth",
    "nearest",
]
_TABLE_RESIZES: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "bicubic"},
    "bicubic_antialiased": {"mode": "bicubic", "antialias": True},
    "bilinear": {"mode": "bilinear"},
    "bilinear_antialiased": {"mode": "bilinear", "antialias": True},
    "bilinear_corner_to_corner": {"mode": "bilinear", "align_corners": True},
}


class PatchConv(nn.Conv3d):
    """A Conv3D over pre-extracted patches. That is one GEMM, far faster than a convolution."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)[..., None, None, None]


class TimeConv(nn.Conv1d):
    """A Conv1D over pre-extracted [tokens, channels, taps] windows, also as one GEMM."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)


class PatchStem(Stem):
    """No learned positions, for a tower that has only RoPE."""

    def build(self, config: Config) -> nn.Module:
        return PatchEmbed(config)


class PatchEmbed(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        tower, side = config.tower, config.preprocessing.patch_size
        kernel = config.preprocessing.frames_per_patch, side, side
        self.conv = PatchConv(3, tower.width, kernel, stride=kernel, bias=tower.stem.patch_bias)
        self.norm = build_norm(tower) if tower.stem.pre_norm else nn.Identity()

    def forward(self, batch: Batch) -> Tensor:
        return self.norm(self.add_positions(self.conv(batch.gather_pixels()).flatten(1), batch))

    def add_positions(self, x: Tensor, batch: Batch) -> Tensor:
        return x


@dataclass(frozen=True, kw_only=True)
class AxisStem(Stem):
    """Gemma 4's: a table of learned positions for columns, and one for rows."""

    axis_tables: int

    @property
    def longest_side(self) -> int:
        return self.axis_tables

    def build(self, config: Config) -> nn.Module:
        return AxisEmbed(config, self)


class AxisEmbed(PatchEmbed):
    def __init__(self, config: Config, stem: AxisStem) -> None:
        super().__init__(config)
        self.axis_positions = nn.Parameter(torch.zeros(2, stem.axis_tables, config.tower.width))

    def add_positions(self, x: Tensor, batch: Batch) -> Tensor:
        row, col = batch.positions.unbind(1)
        return x + self.axis_positions[0, col] + self.axis_positions[1, row]


class NormedStem(AxisStem):
    """Gemma 4 12B's whole tower: LayerNorms on the pixels, on their projection, and after the positions."""

    stands_alone = True

    def build(self, config: Config) -> nn.Module:
        return NormedEmbed(config, self)


class NormedEmbed(nn.Module):
    def __init__(self, config: Config, stem: NormedStem) -> None:
        super().__init__()
        in_features, width = 3 * config.preprocessing.patch_size**2, config.tower.width
        self.pixel_norm = nn.LayerNorm(in_features)
        self.dense = nn.Linear(in_features, width)
        self.norm = nn.LayerNorm(width)
        self.axis_positions = nn.Parameter(torch.zeros(2, stem.axis_tables, width))
        self.position_norm = nn.LayerNorm(width)

    def forward(self, batch: Batch) -> Tensor:
        x = self.norm(self.dense(self.pixel_norm(batch.gather_pixels().flatten(1))))
        row, col = batch.positions.T
        return self.position_norm(x + self.axis_positions[0, col] + self.axis_positions[1, row])


@dataclass(frozen=True, kw_only=True)
class TokenStem(Stem):
    """DINOv3's: no learned positions, and learned tokens before a frame's patches."""

    class_token: bool = False
    registers: int | None = None
    """Learned tokens that follow the class token, and have no position."""

    @property
    def leading_tokens(self) -> int:
        return self.class_token + (self.registers or 0)

    def build(self, config: Config) -> nn.Module:
        return TokenEmbed(config, self)


class TokenEmbed(PatchEmbed):
    def __init__(self, config: Config, stem: TokenStem) -> None:
        super().__init__(config)
        width = config.tower.width
        self.class_token = nn.Parameter(torch.zeros(1, width)) if stem.class_token else None
        self.registers = nn.Parameter(torch.zeros(stem.registers, width)) if stem.registers else None

    def add_positions(self, x: Tensor, batch: Batch) -> Tensor:
        return self.prepend_tokens(x, batch, self.class_token)

    def prepend_tokens(self, x: Tensor, batch: Batch, class_token: Tensor | None) -> Tensor:
        if not (prefix := [tokens for tokens in (class_token, self.registers) if tokens is not None]):
            return x
        frames = x.split([len(frame.pixels) for frame in batch.frames])
        return torch.cat([tokens for frame in frames for tokens in (*prefix, frame)])


@dataclass(frozen=True, kw_only=True)
class TableStem(TokenStem):
    """The original ViT's: a square table of learned positions."""

    position_table: int
    """The table's side, in patches."""
    table_resize: TableResize | None = None
    patch_norm: bool = False
    """A norm on the patches, before their positions are added."""

    @property
    def table_side(self) -> int:
        return self.position_table

    def takes(self, side: int) -> bool:
        return side == self.position_table or self.table_resize is not None

    def build(self, config: Config) -> nn.Module:
        return TableEmbed(config, self)


class TableEmbed(TokenEmbed):
    def __init__(self, config: Config, stem: TableStem) -> None:
        super().__init__(config, stem)
        width, self.table_side, self.table_resize = config.tower.width, stem.position_table, stem.table_resize
        # With a class token, the table is flat and has that token's position first.
        shape = (1 + self.table_side**2,) if stem.class_token else (self.table_side, self.table_side)
        self.positions = nn.Parameter(torch.zeros(*shape, width))
        self.patch_norm = build_norm(config.tower) if stem.patch_norm else nn.Identity()

    def add_positions(self, x: Tensor, batch: Batch) -> Tensor:
        class_token: Tensor | None = self.class_token
        table: Tensor = self.positions
        if class_token is not None:
            class_token, table = class_token + table[:1], table[1:].unflatten(0, (self.table_side, -1))
        runs = (list(run) for _, run in groupby(batch.frames, lambda frame: frame.grid))
        x = self.patch_norm(x)
        x = x + torch.cat([self._gather_positions(run[0], table).repeat(len(run), 1) for run in runs])
        return self.prepend_tokens(x, batch, class_token)

    def _gather_positions(self, frame: Patches, table: Tensor) -> Tensor:
        if self.table_resize == "nearest":  # in float32 like Idefics, since rounding changes the buckets
            edges = torch.arange(1 / len(table), 1.0, 1 / len(table), dtype=torch.float32)
            coordinates = (frame.positions / torch.tensor(frame.grid[1:])).float()
            row, col = upload(torch.bucketize(coordinates, edges, right=True), table.device).unbind(1)
            return table[row, col]
        if self.table_resize is not None or frame.grid[1:] != table.shape[:2]:  # as transformers' option does
            planes = rearrange(table, "row col d -> 1 d row col")
            planes = planes.to(torch.promote_types(table.dtype, torch.float32))
            if self.table_resize == "bilinear_plus_a_tenth":
                scales = [(side + 0.1) / len(table) for side in frame.grid[1:]]
                planes = functional.interpolate(planes, scale_factor=scales, mode="bilinear")
            else:
                options = _TABLE_RESIZES[self.table_resize or "bicubic"]
                planes = functional.interpolate(planes, frame.grid[1:], **options)
            table = rearrange(planes, "1 d row col -> row col d").to(table.dtype)
        row, col = upload(frame.positions, table.device).unbind(1)
        return table[row, col]

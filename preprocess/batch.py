"""Frames packed into one sequence, with their attention metadata."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from mtmd.config import Config, Mode
from mtmd.devices import upload
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.preprocess import geometry
from mtmd.preprocess.patches import Patches


@dataclass(frozen=True, eq=False)
class Batch:
    """The input of one forward call. Each frame's tokens start with any class token and registers."""

    config: Config
    frames: Sequence[Patches]
    positions: Tensor
    """Row and column in the frame: [tokens, 2]. A class token's are 0, so RoPE does not rotate it."""
    metadata_by_mode: dict[int, AttentionMetadata]
    dtype: torch.dtype

    @property
    def seq_lens(self) -> tuple[int, ...]:
        """Each frame's token count."""
        return self.metadata_by_mode[Mode.FULL].seq_lens

    def compute_rotary(self) -> Rotary | None:
        """Return RoPE's tables, if the tower has RoPE."""
        if (rope := self.config.tower.rope) is None:
            return None
        grids = [frame.grid for frame in self.frames]
        angles = rope.compute_angles(self.positions, grids, self.config.tower.head_size // 2)
        return Rotary(angles.cos(), angles.sin())

    def gather_pixels(self) -> Tensor:
        """Return [patches, colour, frame, y, x] on the device. An image is repeated along the frame axis."""
        side, depth = self.config.preprocessing.patch_size, self.config.preprocessing.frames_per_patch
        pattern = "n (c t y x) -> n c t y x"
        uploaded = (upload(frame.pixels, self.positions.device) for frame in self.frames)
        stacks = (rearrange(pixels, pattern, c=3, y=side, x=side) for pixels in uploaded)
        return torch.cat([stack.expand(-1, -1, depth, -1, -1) for stack in stacks]).to(self.dtype)

    def get_stage_metadata(self) -> list[dict[int, AttentionMetadata]]:
        """Return each stage's metadata by block index. A merge inside the tower starts a second stage."""
        tower = self.config.tower
        entries = [(index, self.metadata_by_mode[mode]) for index, mode in enumerate(tower.modes)]
        if tower.merge_after is None:
            return [dict(entries)]
        split = tower.merge_after + 1
        merged = AttentionMetadata.full([length // 4 for length in self.seq_lens], self.positions.device)
        return [dict(entries[:split]), dict.fromkeys(range(split, len(entries)), merged)]

    def select_patch_tokens(self, x: Tensor) -> Tensor:
        """Drop the class tokens and registers from `x`."""
        if not (prefix_length := self.config.tower.stem.leading_tokens):
            return x
        return torch.cat([frame[prefix_length:] for frame in x.split(self.seq_lens)])


def pack_frames(
    frames: Sequence[Patches], config: Config, device: torch.device, dtype: torch.dtype = torch.float32
) -> Batch:
    """Concatenate the frames from `frames_of`. Each frame attends only to itself."""
    positions = [
        frame.positions[: frame.layout.sound[0].rows if frame.layout.sound else None] for frame in frames
    ]
    if prefix_length := config.tower.stem.leading_tokens:
        positions = [functional.pad(each, (0, 0, prefix_length, 0)) for each in positions]
    seq_lens = tuple(map(len, positions))

    def concat(orders: Iterable[Tensor]) -> Tensor:
        return upload(torch.cat(list(map(torch.add, orders, accumulate(seq_lens, initial=0)))), device)

    grid_widths = tuple(frame.grid.cols for frame in frames)
    full = replace(AttentionMetadata.full(seq_lens, device), grid_widths=grid_widths)
    metadata_by_mode: dict[int, AttentionMetadata] = {Mode.FULL: full}
    if config.tower.window is not None:
        radius = geometry.window_radius(config.tower.window, max(seq_lens))
        rows = concat(f.row_order for f in frames), concat(f.row_inverse for f in frames)
        columns = (
            concat(f.column_order for f in frames),
            concat(f.column_inverse for f in frames),
        )
        metadata_by_mode[Mode.ROW_WINDOW] = AttentionMetadata(seq_lens, *rows, radius)
        metadata_by_mode[Mode.COLUMN_WINDOW] = AttentionMetadata(seq_lens, *columns, radius)
    if config.tower.square_window:
        side, merge_size = config.tower.square_window // config.unit, config.preprocessing.merge_size
        squares = [geometry.square_order(frame.grid, merge_size, side) for frame in frames]
        order = concat(order for order, _ in squares)
        sizes = [size for _, counts in squares for size in counts]
        metadata_by_mode[Mode.SQUARE_WINDOW] = AttentionMetadata(tuple(sizes), order, geometry.invert(order))
    return Batch(config, frames, upload(torch.cat(positions), device), metadata_by_mode, dtype)

"""What a ViT is made of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar

from torch import nn

from mtmd.errors import CheckpointError
from mtmd.layers.blocks import Block, Stack
from mtmd.layers.config import BlockConfig
from mtmd.layers.vision_rope import Rope2d
from mtmd.settings import SettingsGroup, build_setting_error

if TYPE_CHECKING:
    from mtmd.config.config import Config

MOST_BLOCKS = 1024


class Mode(IntEnum):
    """A block's kind of attention."""

    FULL = -1
    ROW_WINDOW = 0
    COLUMN_WINDOW = 1
    SQUARE_WINDOW = 2


BAND_MODES = {Mode.ROW_WINDOW, Mode.COLUMN_WINDOW}


@dataclass(frozen=True, kw_only=True)
class Stem(SettingsGroup, ABC):
    """What comes before the blocks. The kinds are in `mtmd/models/vision/stems.py`."""

    stands_alone: ClassVar[bool] = False
    """Whether it is a whole tower without any block."""
    patch_bias: bool = False
    pre_norm: bool = False
    """A norm before the first block."""

    @property
    def leading_tokens(self) -> int:
        """How many of a frame's rows come before its patches."""
        return 0

    @property
    def table_side(self) -> int | None:
        """The side of its square table of positions, if it has one."""
        return None

    @property
    def longest_side(self) -> int:
        """The most patches that a frame may have in a row or a column."""
        return 2**31

    def takes(self, side: int) -> bool:
        """Say whether it has positions for a square of that many patches a side."""
        return side <= self.longest_side

    @abstractmethod
    def build(self, config: "Config") -> nn.Module:
        """Return the module that turns a `Batch` into [rows, width]."""

    def stack(self, config: "Config") -> Stack:
        """Return the blocks that follow it."""
        return Stack(Block(config.tower.block(mode)) for mode in config.tower.modes)


@dataclass(frozen=True, kw_only=True)
class TowerConfig(SettingsGroup, BlockConfig):
    """The stem, the blocks and the final norm. An option that is None or False is absent."""

    stem: Stem
    rope: Rope2d | None = None
    modes: tuple[int, ...]
    """A `Mode` for each block."""
    window: int | None = field(default=None, metadata={"min": 0})
    """The radius of a row or column window, in patches."""
    square_window: int | None = None
    """The side of a square window, in pixels."""
    steps_together: int | None = None
    """How many steps of a video attend to each other."""
    merge_after: int | None = field(default=None, metadata={"min": 0})
    """The block after which each 2 x 2 patches become one."""
    final_norm: bool = False

    def block(self, mode: int) -> BlockConfig:
        """Return one block's settings. Only a block with a row or column window has sinks."""
        shared = {setting.name: getattr(self, setting.name) for setting in fields(BlockConfig)}
        return replace(BlockConfig(**shared), sinks=self.sinks and mode in BAND_MODES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (
            isinstance(self.modes, tuple)
            and (self.modes or self.stem.stands_alone)
            and all(m in list(Mode) for m in self.modes)
        ):
            raise build_setting_error(
                "modes", "a list of -1 (full), 0 (row), 1 (column) and 2 (square window)", self.modes
            )
        if len(self.modes) > MOST_BLOCKS:
            raise CheckpointError(f"there are {len(self.modes)} blocks, and the limit is {MOST_BLOCKS}")
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} heads cannot share {self.kv_heads} key/value heads")
        if self.rope and self.head_size % 4:
            raise CheckpointError(f"rotary positions need a head size that 4 divides, not {self.head_size}")
        if self.window is None and BAND_MODES & set(self.modes):
            raise CheckpointError("there are windowed blocks but no window")
        if self.stem.leading_tokens and set(self.modes) != {Mode.FULL}:
            raise CheckpointError("a class token has no place in a window")
        if self.steps_together and (self.stem.leading_tokens or set(self.modes) != {Mode.FULL}):
            raise CheckpointError("steps that attend to each other can have no windows and no class token")
        if self.merge_after is not None:
            if self.merge_after >= len(self.modes):
                raise CheckpointError(f"there are {len(self.modes)} blocks, and no block {self.merge_after}")
            if self.rope or self.stem.leading_tokens or set(self.modes) != {Mode.FULL}:
                raise CheckpointError(
                    "a merge inside the tower leaves no place for RoPE, windows or a class token"
                )

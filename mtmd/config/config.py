"""A config's three parts, and the flat setting names that users know them by."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import torch
from PIL import Image
from torch import Tensor, nn

from mtmd.config.tower import Mode, TowerConfig
from mtmd.errors import CheckpointError
from mtmd.media.timeline import Timeline
from mtmd.settings import SettingsGroup, build_setting_error, is_number
from mtmd.types import Layout, Size

Resample = Literal["bicubic", "bilinear", "bilinear_antialiased", "lanczos", "nearest", "box", "hamming"]

# Programs and stored folders expect these on every config, whether or not its parts have them.
_WHERE_ABSENT = {
    **dict.fromkeys(("min_pixels", "max_pixels", "tile_size", "longest_edge")),
    **dict.fromkeys(("video_min_pixels", "video_max_pixels", "positions_per_second")),
    **dict.fromkeys(("window", "square_window", "rotary_base", "position_table", "table_resize")),
    **dict.fromkeys(("merger_norm", "inner_blocks")),
    **dict.fromkeys(("merger_norm_bias", "merger_bias", "class_token", "patch_norm"), False),
}


class ResizeStrategy(SettingsGroup, ABC):
    """A resize rule, with its limits. `Budget` drives it, so that a budget means the same in all."""

    minds_turns: ClassVar[bool] = False
    """Whether turning a picture on its side can change its token count."""
    is_for_sound: ClassVar[bool] = False

    @abstractmethod
    def plan(self, config: "Config", source: Size, min_tokens: int | None) -> Layout:
        """Choose the model's own size, or a larger one for `min_tokens`."""

    @abstractmethod
    def shrink(self, config: "Config", layout: Layout, max_tokens: int) -> Layout:
        """Replace a layout that has too many tokens. If none fits, return the smallest."""

    @abstractmethod
    def draw(self, config: "Config", image: Image.Image, layout: Layout) -> list[Tensor]:
        """Return each segment's frames as [frames, height, width, 3], in levels from 0 to 255."""

    def least_tokens(self, config: "Config") -> int:
        """Count the tokens of the smallest picture that the model is used to."""
        return 1

    def check(self, config: "Config") -> None:
        """Refuse limits that do not suit the other parts."""


class FrameSampler(SettingsGroup, ABC):
    """Which frames of a clip a model sees, and at what size."""

    fps: ClassVar[float]
    most_frames: ClassVar[int]

    @abstractmethod
    def choose(self, timeline: Timeline, fps: float, most: int) -> list[int]:
        """Return the rising indexes of the frames to use."""

    @abstractmethod
    def plan_step(self, config: "Config", source: Size, frames: int, min_tokens: int | None) -> Layout:
        """Like `ResizeStrategy.plan`, for one temporal patch of a clip of `frames` frames."""

    def time_step(self, seconds: float) -> float | None:
        """Return how far a step of that length moves M-RoPE's time position, if the length counts."""
        return None


@dataclass(frozen=True, kw_only=True)
class Preprocessing(SettingsGroup):
    """How pixels become patches."""

    patch_size: int
    merge_size: int
    frames_per_patch: int = 1
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    resample: Resample
    do_resize: bool = True
    video_do_resize: bool = True
    sizing: ResizeStrategy
    video: FrameSampler | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("image_mean", self.image_mean), ("image_std", self.image_std)):
            is_sound = isinstance(value, tuple) and len(value) == 3 and all(map(is_number, value))
            if not is_sound or (name == "image_std" and min(value) <= 0):
                raise build_setting_error(name, "three numbers, one a colour", value)


@dataclass(frozen=True, kw_only=True)
class ProjectorConfig(SettingsGroup, ABC):
    """What follows the tower. Each kind stands beside its module, in `projectors/`."""

    pool: ClassVar[str | None] = None
    """The `pool` of its embeddings."""
    reads_frames: ClassVar[bool] = False
    """Whether its module mixes a frame's merge units. It then takes the frames' segments too."""
    out_width: int

    @property
    def pools(self) -> bool:
        """Whether it makes one vector of a frame, for search. Its module then takes the frames' lengths."""
        return self.pool is not None

    @property
    def tapped_blocks(self) -> tuple[int, ...]:
        """The blocks whose outputs the module takes too, after the tower's own."""
        return ()

    @abstractmethod
    def build(self, config: "Config") -> nn.Module:
        """Return the module that turns [patches, tower width] into [tokens, embedding width]."""

    def join(self, module: nn.Module, rows: Tensor, layout: Layout) -> Tensor:
        """Make an item's embedding of the rows that the module gave for its frames, and of its `marks()`."""
        if not any(any(segment.marks) for segment in layout.segments):
            return rows
        firsts = accumulate((part.grid.frames * part.frame_tokens for part in layout.segments), initial=0)
        places = [
            at for part, first in zip(layout.segments, firsts, strict=False) for at in part.places(first)
        ]
        return torch.cat([rows, cast(Any, module).marks().to(rows)])[places]


@dataclass(frozen=True, kw_only=True)
class Config(SettingsGroup):
    """A vision model's settings. Each is also an attribute here, which is None where it does not apply."""

    family: str
    preprocessing: Preprocessing
    tower: TowerConfig
    head: ProjectorConfig

    @property
    def unit(self) -> int:
        """The side of a merge unit in pixels."""
        return self.preprocessing.patch_size * self.preprocessing.merge_size

    @property
    def is_for_sound(self) -> bool:
        return self.preprocessing.sizing.is_for_sound

    @property
    def unit_patches(self) -> int:
        return self.preprocessing.merge_size**2

    @property
    def embedding_width(self) -> int:
        return self.head.out_width * (1 + len(self.head.tapped_blocks))

    @property
    def frames_together(self) -> int:
        return self.tower.steps_together or 1

    @property
    def unit_rows(self) -> int:
        """How many rows the tower leaves of a merge unit."""
        return self.unit_patches // (1 if self.tower.merge_after is None else 4)

    def head_rows(self, layout: Layout) -> list[int]:
        """Count the rows that the head makes of each frame, or of each few that attend to each other."""
        return [1 if self.head.pools else part.tokens for part in layout.split(self.frames_together)]

    def __post_init__(self) -> None:
        tower, last_tapped = self.tower, max(self.head.tapped_blocks, default=-1)
        if Mode.SQUARE_WINDOW in tower.modes and (tower.square_window or 0) < self.unit:
            raise CheckpointError(f"square windows need a side of at least {self.unit} pixels")
        if tower.merge_after is not None and self.preprocessing.merge_size % 2:
            raise CheckpointError("a merge inside the tower needs an even merge size")
        if last_tapped >= len(tower.modes):
            raise CheckpointError(f"there are {len(tower.modes)} blocks, and no block {last_tapped}")
        self.preprocessing.sizing.check(self)

    if not TYPE_CHECKING:  # flat names are for users; the source reads typed ones

        def __getattr__(self, name: str) -> Any:
            # Unpickling asks for attributes before there are any parts.
            if vars(self) and name in (settings := self.settings()):
                return settings[name]
            raise AttributeError(f"a config has no setting {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.settings()]

    def settings(self) -> dict[str, Any]:
        present = super().settings()
        return present | {name: value for name, value in _WHERE_ABSENT.items() if name not in present}

    def rounded(self) -> dict[str, Any]:
        """Return the settings as both file forms agree on them: GGUF has float32 where JSON has float64."""
        return {name: _rounded(value) for name, value in self.settings().items()}

    def overridden(self, overrides: Mapping[str, Any]) -> "Config":
        """Return this config with the caller's settings in place of the checkpoint's."""
        if not isinstance(overrides, Mapping):
            raise CheckpointError(f"overrides must be a dict of settings, not {overrides!r:.60}")
        known = [name for name in super().settings() if name != "family"]
        for name, value in overrides.items():
            if name not in known and not (value is False and _WHERE_ABSENT.get(name) is False):
                raise CheckpointError(f"cannot override {name!r}; {self.family} has: {', '.join(known)}")
            if value is None:
                raise CheckpointError(f"cannot override {name!r} with None")
        return self.replace_settings(
            {k: tuple(v) if isinstance(v, list) else v for k, v in overrides.items()}
        )


def _rounded(value: object) -> object:
    if isinstance(value, tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value

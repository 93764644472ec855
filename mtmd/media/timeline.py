"""When a clip's frames are shown, and choosing among them by time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mtmd.types import Size


@dataclass(frozen=True, eq=False)
class Timeline:
    times: NDArray[np.float64]
    """Each frame's second, from 0."""
    duration: float

    def __len__(self) -> int:
        return len(self.times)

    def shown_at(self, seconds: Any) -> Any:
        """Return the frame that is on the screen at each of these times."""
        return np.searchsorted(self.times, np.asarray(seconds) + 1e-6, side="right") - 1

    def first_from(self, seconds: Any) -> list[int]:
        """Choose the first frame at or after each of these times, or the last, each once."""
        places = np.searchsorted(self.times, np.asarray(seconds) - 1e-6)
        return sorted(set(places.clip(max=len(self) - 1).tolist()))

    def count_at(self, fps: float, least: int, most: int) -> int:
        """Count the frames to take at a rate, within these limits and the clip's own length."""
        return min(max(int(self.duration * fps + 1e-6), least), most, len(self))

    def spread(self, count: int, first: int = 0, last: int = -1, *, nearest: bool = False) -> list[int]:
        """Choose frames evenly in time, both ends included. One that stays on long is chosen once."""
        last %= len(self)
        if self.is_steady:  # counting gives the same frames, and rounds as the models' own processors do
            places = np.linspace(first, last, count)
            chosen = (places.round() if nearest else places).astype(int)
        elif count > last - first:
            chosen = np.arange(first, last + 1)
        else:
            chosen = self.shown_at(np.linspace(self.times[first], self.times[last], count))
        return sorted(set(chosen.tolist()))

    def starts(self, count: int, offset: float = 0.0) -> list[int]:
        """Choose a frame of each of `count` equal stretches of time: the first, or one that far into it."""
        places = np.arange(count) + offset
        if self.is_steady or count >= len(self):
            chosen = (places * (len(self) / count)).astype(np.float32).astype(int)
        else:
            chosen = self.shown_at(places * (self.duration / count))
        return sorted(set(chosen.tolist()))

    @property
    def is_steady(self) -> bool:
        gaps = np.diff(self.times)
        return not len(gaps) or bool(np.ptp(gaps) <= 0.0011)  # Matroska rounds to milliseconds


class Clip(Protocol):
    """An opened video, whose frames are decoded only when they are asked for."""

    @property
    def timeline(self) -> Timeline: ...

    @property
    def size(self) -> Size:
        """As it is shown."""

    def frames(self, indexes: Sequence[int]) -> Iterator[Image.Image]:
        """Yield upright RGB frames. The indexes rise."""

    def digest(self) -> str: ...

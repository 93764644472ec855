"""Media that has been opened and sized, and whose patches are made when they are wanted."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, cast

import torch
import xxhash
from PIL import Image
from torch import Tensor

from mtmd.config import Config
from mtmd.devices import upload
from mtmd.input_warnings import InputWarning
from mtmd.media.audio import Audio, digest_of_sound
from mtmd.media.timeline import Clip
from mtmd.preprocess.patches import Patches, cut_into_patches, frames_of, with_geometry
from mtmd.preprocess.sound import SoundRule
from mtmd.types import Layout


class Frame(NamedTuple):
    """A picture, a tile or a step of a video: what a tower can encode apart from the rest."""

    patches: Patches
    source: Tensor
    """What the patches were cut from, which stays on the host."""

    def digest(self) -> bytes:
        """Return a hash that is quick even beside a GPU's pass."""
        return xxhash.xxh3_128_digest(
            self.source.detach().contiguous().view(torch.uint8).numpy(force=True).data
        )


@dataclass(frozen=True, eq=False)
class Item(ABC):
    """A picture, a video, sound or ready patches, with its layout."""

    layout: Layout
    config: Config
    losses: tuple[InputWarning, ...] = field(default=(), kw_only=True)

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the content. With the layout, it decides an encoder's result."""

    @abstractmethod
    def frames(self, device: torch.device) -> Iterator[Frame]:
        """Yield the frames in order."""

    def shrunk(self) -> "Item":
        """Return the item in the form that takes the least memory while it waits."""
        return self


class PixelItem(Item):
    """An item that has yet to be cut into patches."""

    @abstractmethod
    def resized(self) -> Iterator[tuple[Tensor, Layout]]:
        """Yield runs of frames as [frames, height, width, 3] levels, each with its own layout."""

    def patches(self) -> Iterator[Patches]:
        return (cut_into_patches(levels, layout, self.config) for levels, layout in self.resized())

    def frames(self, device: torch.device) -> Iterator[Frame]:
        """Yield the frames in order. They are cut on the device, since bytes travel faster than floats."""
        for levels, layout in self.resized():
            step = len(levels) // layout.grid.frames * self.config.frames_together
            layouts = layout.split(self.config.frames_together)
            for source, sent, own in zip(
                levels.split(step), upload(levels, device).split(step), layouts, strict=True
            ):
                yield Frame(cut_into_patches(sent, own, self.config), source)


@dataclass(frozen=True, eq=False)
class PictureItem(PixelItem):
    """A decoded picture, still at its full size."""

    image: Image.Image

    def digest(self) -> str:
        return hashlib.sha256(self.image.tobytes()).hexdigest()

    def resized(self) -> Iterator[tuple[Tensor, Layout]]:
        return self.shrunk().resized()

    def shrunk(self) -> "ResizedItem":
        levels = self.config.preprocessing.sizing.draw(self.config, self.image, self.layout)
        return ResizedItem(self.layout, self.config, levels, losses=self.losses)


@dataclass(frozen=True, eq=False)
class ResizedItem(PixelItem):
    levels: list[Tensor]
    """One for each segment."""

    def digest(self) -> str:
        return "".join(map(_sha256, self.levels))

    def resized(self) -> Iterator[tuple[Tensor, Layout]]:
        return zip(self.levels, map(self.layout.of, self.layout.segments), strict=True)


@dataclass(frozen=True, eq=False)
class VideoItem(PixelItem):
    """A clip and its chosen frames, which are decoded as they are wanted."""

    clip: Clip
    indexes: list[int]

    def digest(self) -> str:
        return self.clip.digest()

    def resized(self) -> Iterator[tuple[Tensor, Layout]]:
        sizing, depth = self.config.preprocessing.sizing, self.config.preprocessing.frames_per_patch
        frames = (sizing.draw(self.config, image, self.layout)[0] for image in self.clip.frames(self.indexes))
        while group := list(islice(frames, depth * self.config.frames_together)):
            group += group[-1:] * (-len(group) % depth)
            yield torch.cat(group), self.layout.of(self.layout.main.first(len(group) // depth))


@dataclass(frozen=True, eq=False)
class SoundItem(Item):
    """Sound, which is decoded as its windows are wanted."""

    audio: Audio
    video: VideoItem | None = None
    """The frames that it goes with, which are for another tower."""

    def digest(self) -> str:
        return digest_of_sound(self.audio)

    def patches(self) -> Iterator[Patches]:
        windows = cast(SoundRule, self.config.preprocessing.sizing).windows(self.audio, self.layout)
        for spectra, layout in zip(windows, self.layout.split(1), strict=True):
            yield with_geometry(spectra, layout, self.config)

    def frames(self, device: torch.device) -> Iterator[Frame]:
        return (Frame(window, window.pixels) for window in self.patches())


@dataclass(frozen=True, eq=False)
class ReadyItem(Item):
    """Patches that the caller made."""

    ready: Patches

    def digest(self) -> str:
        return _sha256(self.ready.pixels)

    def frames(self, device: torch.device) -> Iterator[Frame]:
        return (Frame(frame, frame.pixels) for frame in frames_of(self.ready, self.config))


def _sha256(values: Tensor) -> str:
    return hashlib.sha256(values.contiguous().numpy(force=True).data).hexdigest()

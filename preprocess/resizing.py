"""What the resize rules share."""

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn import functional

from mtmd.config import Config
from mtmd.types import Grid, Layout, Size, WholePicture

MOST_ENLARGED_TOKENS = 16384  # the largest limit of any published model


def whole_layout(
    config: Config, source: Size, size: Size, content: Size | None = None, *, centred: bool = False
) -> Layout:
    """Lay out a picture that is not cut into tiles."""
    picture = WholePicture(
        grid_of(config, size), config.preprocessing.merge_size, size, content=content, centred=centred
    )
    return Layout(config.family, source, (picture,))


def grid_of(config: Config, size: Size, frames: int = 1) -> Grid:
    patch_size = config.preprocessing.patch_size
    return Grid(frames, size.height // patch_size, size.width // patch_size)


def cut_into_tiles(whole: Tensor, tiles: tuple[int, int]) -> Tensor:
    return rearrange(whole, "(row h) (col w) c -> (row col) h w c", row=tiles[0], col=tiles[1])


def pixels_for(config: Config, min_tokens: int, max_pixels: float) -> float:
    """Return the area to enlarge a picture to. It may pass the model's own maximum, but not without bound."""
    return min(min_tokens * config.unit**2, max(max_pixels, MOST_ENLARGED_TOKENS * config.unit**2))


def levels(image: Image.Image) -> Tensor:
    """Return an RGB image as [height, width, 3]."""
    return torch.from_numpy(np.array(image))


def pillow_filter(config: Config) -> Image.Resampling:
    return Image.Resampling[config.preprocessing.resample.removesuffix("_antialiased").upper()]


def resize(config: Config, image: Image.Image, size: Size) -> Tensor:
    """Stretch to [height, width, 3] levels."""
    # As SGLang and vLLM do it: on floats, with no antialiasing.
    if config.preprocessing.resample == "bilinear":
        planes = rearrange(levels(image).float(), "h w c -> 1 c h w")
        planes = functional.interpolate(planes, (size.height, size.width), mode="bilinear")
        return rearrange(planes, "1 c h w -> h w c")
    # In one call Pillow picks the order of the two passes, and the rounding between them shows.
    kernel = pillow_filter(config)
    return levels(image.resize((size.width, image.height), kernel).resize(size, kernel))

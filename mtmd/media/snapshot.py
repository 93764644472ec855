"""Copying an iterator's item before the next is asked for."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor

from mtmd.embedding import Embedding
from mtmd.media import profiles
from mtmd.media.decoding import ReadOptions, upright
from mtmd.media.reader import Raster, opened
from mtmd.media.source import rereadable

_LARGEST_FILE = 2**24  # a few dozen wait at a time


def snapshot(media: Any, options: ReadOptions, largest_file: float = _LARGEST_FILE) -> Any:
    """Copy what a generator may close, refill or rewrite as soon as it is asked for its next item.

    A video, a page and a larger file are returned as they are. Read those before asking for the next.
    """
    if isinstance(media, np.ndarray):
        return media.copy()
    if isinstance(media, Tensor):
        return media.detach().clone()
    if isinstance(media, Embedding):
        return replace(media, values=media.values.clone())
    if isinstance(media, Image.Image):
        with opened(media, options) as found:
            raster = cast(Raster, found)
            copy = upright(cast(Image.Image, raster.content), options, raster.file).copy()
        copy.info = {key: media.info.get(key) for key in profiles.KEYS}  # for whoever reads it to apply
        return copy
    if isinstance(media, bytearray | memoryview):
        return bytes(media)
    return rereadable(media, largest_file)

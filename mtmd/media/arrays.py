"""Arrays and tensors as pictures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mtmd.errors import MediaError
from mtmd.media.decoding import Deferred

Array = NDArray[Any] | Tensor
_CHANNEL_COUNTS = (1, 3, 4)


def open_array(array: Array) -> Deferred:
    shape = tuple(array.shape)
    channels_first = _channels_come_first(shape)
    height, width = shape[1:] if channels_first else shape[:2]
    return Deferred((width, height), lambda: _image_of(array, channels_first))


def _image_of(array: Array, channels_first: bool) -> Image.Image:
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    pixels = _to_8_bits(array)
    if channels_first:
        pixels = np.moveaxis(pixels, 0, -1)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _channels_come_first(shape: tuple[int, ...]) -> bool:
    if len(shape) == 2 and 0 not in shape:
        return False
    first, last = (len(shape) == 3 and 0 not in shape and shape[end] in _CHANNEL_COUNTS for end in (0, -1))
    if first and last and shape != (1, 1, 1):
        raise MediaError(
            f"an array of shape {shape} could have its channels first or last; "
            "pass a PIL image instead, such as PIL.Image.fromarray(array) with channels last"
        )
    if not (first or last):
        raise MediaError(
            f"an array of shape {shape} is not one picture; pass HW, HWC or CHW with 1, 3 or 4 channels"
        )
    return first


def _to_8_bits(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    advice = "pass uint8, or floats from 0 to 1"
    if array.dtype.kind != "f":
        raise MediaError(f"an array of {array.dtype} has no known range; {advice}")
    low, high = array.min(), array.max()
    if np.isnan(low):
        raise MediaError(f"the array holds NaN; {advice}")
    if low < 0 or high > 1:
        raise MediaError(f"the array's floats run from {low:g} to {high:g}; {advice}")
    return np.rint(array.astype(np.float32) * 255).astype(np.uint8)

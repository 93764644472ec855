"""Any of Pillow's modes as 8-bit RGB on white."""

from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mtmd.errors import MediaError
from mtmd.media import png
from mtmd.media.failures import decoding
from mtmd.media.profiles import in_srgb

_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT, _WHITE_IS_ZERO, _UNSIGNED = 258, 262, 339, 0, 1  # TIFF's
_NEARLY_WHITE = 248


def png_layout(image: Image.Image) -> str | None:
    """Return how a PNG file stores its samples. Pillow forgets that once it has loaded them."""
    tiles = getattr(image, "tile", None)
    return str(tiles[0].args) if image.format == "PNG" and tiles else None


def colour_key_alpha(image: Image.Image, layout: str | None, file: IO[bytes] | None) -> Image.Image | None:
    """Return the alpha that a colour key stands for. Pillow compares keys at the wrong depth."""
    key = image.info.get("transparency")
    if key is None or image.mode not in ("L", "RGB", "I", "I;16", "I;16B", "I;16L"):
        return None
    samples = np.atleast_3d(np.asarray(image))
    if layout in ("L;2", "L;4") and key < 2 ** int(layout[-1]):
        key *= 255 // (2 ** int(layout[-1]) - 1)
    elif layout == "RGB;16B" and file is not None:
        samples = samples.astype(np.uint16) << 8 | _low_bytes(file)
    elif image.mode == "RGB" and (layout == "RGB;16B" or max(key) > 255):
        key = [sample >> 8 for sample in key]
    return Image.fromarray((samples != np.array(key)).any(axis=2).astype(np.uint8) * 255)


def _low_bytes(file: IO[bytes]) -> NDArray[Any]:
    """Pillow keeps the high byte of 16-bit colour. Read in the other byte order, that is the low one."""
    file = png.without_faulty_metadata(file)
    with decoding():
        again = Image.open(file, formats=["PNG"])
        again.tile = [tile._replace(args="RGB;16L") for tile in again.tile]
        return np.asarray(again)


def in_plain_mode(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Return 8-bit samples, with any transparency as a channel. It may be the image itself."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _grey_in_8_bits(image)
    elif image.format == "TGA" and image.mode == "RGBA" and not image.getchannel("A").getbbox():
        return image.convert("RGB")  # many programs leave the fourth byte unused
    if alpha is not None:
        return Image.merge(f"{image.mode}A", [*image.split(), alpha])
    if image.has_transparency_data:
        return image.convert("LA" if image.mode in ("1", "LA", "La") else "RGBA")
    return image.convert("RGB") if image.mode == "P" else image


def on_backdrop(plain: Image.Image, info: Mapping[Any, Any], backdrop: str) -> Image.Image:
    """Return a new RGB image with no metadata, converted by any colour profile in `info`.

    White shapes that would vanish on `backdrop` are composited on black.
    """
    rgb = in_srgb(plain, info)
    if plain.mode in ("LA", "RGBA"):
        foreground, alpha = rgb, plain.getchannel("A")
        rgb = Image.composite(foreground, Image.new("RGB", rgb.size, backdrop), alpha)
        if np.ptp(alpha.getextrema()) >= 128 and np.min(rgb.getextrema()) >= _NEARLY_WHITE:
            rgb = Image.composite(foreground, Image.new("RGB", rgb.size, "black"), alpha)
    rgb.info = {}
    return rgb


def _white_level(samples: NDArray[Any], bits: int) -> int:
    if samples.dtype.kind == "f":
        return 1
    if bits > 16 and samples.max() <= 65535:  # wide integers are where older programs put 16 bits
        return 65535
    return 65535 if samples.dtype.kind == "i" and bits > 8 else (1 << bits) - 1


def in_8_bits(samples: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    white = _white_level(samples, bits)
    if not (samples.min() >= 0 and samples.max() <= white):
        found = f"{samples.min():g} to {samples.max():g}"
        raise MediaError(f"its levels run from {found}, outside 0 to {white}; scale it to 8 bits first")
    levels = samples.astype(np.float32)
    levels *= 255 / white
    rounded: NDArray[np.uint8] = np.rint(levels, out=levels).astype(np.uint8)
    return rounded


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    if image.mode == "I" and bits == 32 and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        samples = samples.view(np.uint32)  # Pillow has only signed ones
    is_8_bit = image.mode == "I" and image.format is None and samples.max() <= 255
    levels = in_8_bits(samples, 8 if is_8_bit else bits)
    return Image.fromarray(255 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels)

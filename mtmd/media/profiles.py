"""Colours as sRGB, by an ICC profile or by the code points of H.273 (CICP), which video and HDR use."""

import io
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

Floats = NDArray[np.float64]

LARGEST_PROFILE = 2**25
KEYS = ("icc_profile", "nclx_profile")  # in an image's `info`, as Pillow and pillow-heif name them

_BT709, _BT2020 = 1, 9
_LINEAR, _PQ, _HLG = 8, 16, 18
HDR = _PQ, _HLG
_CHROMATICITIES = {  # of red, green and blue
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),  # Display P3
}
_D65 = 0.3127, 0.329
_WHITE_NITS, _PEAK_NITS = 203, 1000  # BT.2408's white in HDR, and the display that HDR is made for
_M1, _M2, _C1, _C2, _C3 = 0.1593017578125, 78.84375, 0.8359375, 18.8515625, 18.6875  # PQ's
_TABLE_SIDE = 52  # every fifth level
_COLOUR_BOX = re.compile(rb"(?P<length>\0...)colr(nclx\0(?P<cicp>.\0.)|[\2\3]..(?=.{36}acsp))", re.DOTALL)


def in_srgb(plain: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """Return a new RGB image. As in a viewer, a profile that is broken or does not fit is passed over."""
    profile, nclx = map(info.get, KEYS)
    if profile and isinstance(profile, bytes):
        transform = _transform(profile, Image.getmodebase(plain.mode) if plain.mode != "CMYK" else "CMYK")
        return transform.apply(plain.convert(transform.input_mode)) if transform else plain.convert("RGB")
    table = _table(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None
    return plain.convert("RGB").filter(table) if table else plain.convert("RGB")


def code_points(primaries: int, transfer: int) -> dict[Any, Any]:
    """Return them as an image's `info`."""
    return {"nclx_profile": {"color_primaries": primaries, "transfer_characteristics": transfer}}


def missed_by_pillow(file: IO[bytes]) -> dict[Any, Any]:
    """Return what it leaves out of `info`: an AVIF's code points, or the profile of a JPEG 2000 or a BMP."""
    file.seek(0)
    if (head := file.read(4096)).startswith(b"BM") and head[70:74] == b"DEBM":
        file.seek(14 + int.from_bytes(head[126:130], "little"))
        return {"icc_profile": file.read(LARGEST_PROFILE)}
    if (box := _COLOUR_BOX.search(head)) is None:
        return {}
    if box["cicp"]:
        return code_points(*box["cicp"][::2])
    file.seek(box.end())
    return {"icc_profile": file.read(int.from_bytes(box["length"]))}


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a variant of sRGB too, whose rounding would move some values by a level."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = "RGB" if mode == "L" and source.profile.xcolor_space == "RGB " else mode
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    probe = Image.fromarray(np.rint(255 * _cube(18)).astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


@lru_cache(maxsize=8)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    if primaries not in _CHROMATICITIES:  # the others are close to BT.709's, or unstated
        primaries = _BT2020 if transfer in HDR else _BT709
    if primaries == _BT709 and transfer not in (_LINEAR, *HDR):
        return None
    to_bt709 = np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries))
    light = (_light(_cube(_TABLE_SIDE), transfer) @ to_bt709.T).clip(0)
    light = (_tone_mapped(light) if transfer in HDR else light).clip(0, 1)
    levels = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, levels.astype(np.float32))


def _cube(side: int) -> Floats:
    """Return evenly spaced colours from 0 to 1, with red changing fastest."""
    return np.indices((side,) * 3).reshape(3, -1).T[:, ::-1] / (side - 1.0)


def _to_xyz(primaries: int) -> Floats:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*_CHROMATICITIES[primaries], _D65))
    matrix: Floats = np.transpose(colours) * np.linalg.solve(np.transpose(colours), white)
    return matrix


def _light(signal: Floats, transfer: int) -> Any:
    """Return the light that a display gives, with white at 1. The HDR formulas are BT.2100's."""
    if transfer == _PQ:
        return _from_pq(signal)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal > 0.5, bright, signal**2 / 3)
        return scene * (scene @ _to_xyz(_BT2020)[1])[:, None] ** 0.2 * _PEAK_NITS / _WHITE_NITS
    if transfer == _LINEAR:
        return signal
    return np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)


def _tone_mapped(light: Floats) -> Any:
    """Roll each channel's highlights off to white, by BT.2390's curve."""
    peak, white = _to_pq(_PEAK_NITS / _WHITE_NITS), _to_pq(1.0)
    knee = 1.5 * white - 0.5 * peak
    share = ((_to_pq(light) - knee) / (peak - knee)).clip(0, 1)
    rolled = _from_pq(white - (white - knee) * (1 - share) ** 3)  # its Hermite spline, multiplied out
    return np.where(share > 0, rolled, light)


def _from_pq(signal: Any) -> Any:
    root = signal ** (1 / _M2)
    return (np.maximum(root - _C1, 0) / (_C2 - _C3 * root)) ** (1 / _M1) * 10_000 / _WHITE_NITS


def _to_pq(light: Any) -> Any:
    power = (light * _WHITE_NITS / 10_000) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2

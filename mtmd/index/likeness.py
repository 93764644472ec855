"""Whether two pictures, or two soundtracks, differ only as resizing and recompressing make them differ."""

import math
from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageStat

from mtmd.media.audio import Audio, samples_of
from mtmd.media.soundtrack import tracks_of

Plane = NDArray[np.float32]

MAX_OVERVIEW_SIDE = 2048
"""Larger images are compared at this size, and then at full resolution in tiles."""
_TILE_SIDE = 1024
_TILE_OVERLAP = 32  # the blur crops each tile's border
_FULL_TOLERANCE_RANGE = 100  # levels; tolerances shrink in proportion for an image with a narrower range
_MAX_UPSCALE_ERROR_RATIO = 0.7  # a downscaled copy scores 0.9 or more, even that of a blurry image
_LEAST_SIDE, _BLOCK = 32, 8
_FLAT_CONTRAST = 40  # levels: what a block without an edge is allowed as if it had
# A block's error is a share of its contrast. Compression spreads error over all edges, and an edit over few.
_FREE_LEVELS, _TIMES_THE_USUAL, _MOST_ERROR = 6, 1.7, 0.19
_MOST_SHIFT = 0.12  # pixels; the frames of a burst lie further apart
_MOST_COLOUR = 12  # levels of chroma
_MOST_SATURATION, _MOST_STRETCH = 1.12, 0.015
_SOUND_RATE, _LOUDNESS_SAMPLES, _MOST_LOUDNESS_ERROR = 4000, 400, 0.2


def compute_mismatch(first: Image.Image, second: Image.Image, *, is_lossless: bool = False) -> float:
    """Compare two RGB images of one orientation, at the smaller one's size. A duplicate scores below 1.

    Args:
        is_lossless: Neither file has compression error, so uniform regions must be equal.
    """
    sides = np.minimum(first.size, second.size)
    stretch = abs(math.log(first.width * second.height / (first.height * second.width)))
    if stretch > _MOST_STRETCH + (1 / sides).sum():  # each side was rounded
        return math.inf
    scale = max(1, sides.max() / MAX_OVERVIEW_SIDE)
    size = tuple((sides / scale).round().clip(_LEAST_SIDE).astype(int).tolist())
    overviews = [image.resize(size, Image.Resampling.BICUBIC) for image in (first, second)]
    level_range = min(np.ptp(np.array(image.getextrema()), axis=1).max() for image in (first, second))
    tolerance = min(1.0, max(1, int(level_range)) / _FULL_TOLERANCE_RANGE)
    error = _compare_region(overviews, tolerance, is_lossless, is_overview=True)
    if scale > 1:
        for tiles in _iter_tiles([first, second], sides.clip(_LEAST_SIDE).tolist()):
            if error >= 1:
                break
            error = max(error, _compare_region(tiles, tolerance, is_lossless, is_overview=False))
    return error


def is_upscaled(large: Image.Image, small: Image.Image) -> bool:
    """Whether upscaling `small` reproduces `large` far better than downscaling `large` reproduces `small`."""

    def compute_resize_error(source: Image.Image, target: Image.Image) -> float:
        differences = (
            ImageChops.difference(source.resize(target.size, resample), target)
            for resample in Image.Resampling
        )
        return min(ImageStat.Stat(difference).rms[0] for difference in differences)

    large, small = large.convert("L"), small.convert("L")
    return compute_resize_error(small, large) < _MAX_UPSCALE_ERROR_RATIO * compute_resize_error(large, small)


def _iter_tiles(images: list[Image.Image], size: list[int]) -> Iterator[list[Image.Image]]:
    """Yield the overlapping tiles that `images` would have if they were resized to `size`."""
    edges = (np.linspace(0, side, math.ceil(side / _TILE_SIDE) + 1).astype(int) for side in size)
    for (left, right), (top, bottom) in product(*map(pairwise, edges)):
        box = np.minimum((left, top, right + _TILE_OVERLAP, bottom + _TILE_OVERLAP), size * 2)
        tile_size = tuple((box[2:] - box[:2]).tolist())
        yield [
            image.resize(tile_size, Image.Resampling.BICUBIC, tuple(box * (image.size * 2) / (size * 2)))
            for image in images
        ]


def _compare_region(
    images: list[Image.Image], tolerance: float, is_lossless: bool, *, is_overview: bool
) -> float:
    """Saturation and motion are properties of the whole image, so only an overview is checked for them."""
    if is_lossless and _has_unequal_uniform_block(*images):
        return math.inf
    (luma, *chroma), (other_luma, *other_chroma) = (image.convert("YCbCr").split() for image in images)
    chromas = np.array([[_blurred(each.reduce(4)) for each in pair] for pair in (chroma, other_chroma)]) - 128
    if np.abs(chromas[0] - chromas[1]).max() > _MOST_COLOUR * tolerance:
        return math.inf
    min_saturation, max_saturation = sorted(np.sqrt(np.square(chromas).mean((1, 2, 3))))
    if is_overview and max_saturation > _MOST_SATURATION * min_saturation + 1:
        return math.inf
    levels = _blurred(luma)
    difference = levels - _blurred(other_luma)
    levels -= difference / 2
    edit = _largest_edit(levels / tolerance, difference / tolerance)
    return math.inf if is_overview and edit < 1 and _shift(levels, difference) > _MOST_SHIFT else edit


def _has_unequal_uniform_block(first: Image.Image, second: Image.Image) -> bool:
    """Resampling preserves a uniform region, where a difference of one level may be another class label."""
    rows, columns = first.height // _BLOCK, first.width // _BLOCK
    pixels = np.dstack([np.asarray(first), np.asarray(second)])[: rows * _BLOCK, : columns * _BLOCK]
    blocks = pixels.reshape(rows, _BLOCK, columns, _BLOCK, 6)
    is_uniform = (blocks == blocks[:, :1, :, :1]).all(1).all((2, 3))
    colours = blocks[:, 0, :, 0][is_uniform]
    return bool((colours[:, :3] != colours[:, 3:]).any())


def sound_alike(first: str, second: str) -> bool:
    """Compare two videos' loudness and pitch through time. One that has lost its sound is no copy."""
    ours, theirs = _contour(first), _contour(second)
    if abs(len(ours) - len(theirs)) > 3:  # an encoder pads the end
        return not ours.any() and not theirs.any()
    ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    seconds = np.arange(0, len(ours), _SOUND_RATE // _LOUDNESS_SAMPLES)
    errors, energy = (np.add.reduceat(np.square(x), seconds) for x in (ours - theirs, ours + theirs))
    return bool((errors <= _MOST_LOUDNESS_ERROR**2 * (energy / 4 + 1e-4)).all())


def _contour(video: str) -> Plane:
    """Return the strength of the wave and of its slope, ten times a second."""
    runs = samples_of(Audio(video), _SOUND_RATE, _LOUDNESS_SAMPLES) if "audio" in tracks_of(video) else ()
    strengths = [(run.std(), np.diff(run, prepend=run[0]).std()) for run in runs]
    return np.array(strengths, np.float32).reshape(-1, 2)


def _largest_edit(levels: Plane, difference: Plane) -> float:
    """Return the worst block's error, as a share of what it is allowed."""
    contrast = _most_nearby(_most_in_blocks(levels)) + _most_nearby(_most_in_blocks(-levels))
    errors, scale = _most_in_blocks(np.abs(difference)), _FLAT_CONTRAST + contrast
    usual = np.quantile((errors / scale)[contrast >= contrast.max() / 4], 0.9)
    allowed = np.minimum(_FREE_LEVELS + _TIMES_THE_USUAL * usual * scale, _MOST_ERROR * scale)
    return float((errors / allowed).max())


def _shift(levels: Plane, difference: Plane) -> float:
    """Return how far the affine motion that best explains the difference moves an edge (Lucas and Kanade)."""
    down, across = (np.linspace(-1, 1, side, dtype=np.float32)[::2] for side in levels.shape)
    slopes = np.array(np.gradient(levels))[:, ::2, ::2]
    motions = np.stack([(slope * ramp).ravel() for slope in slopes for ramp in (1, across, down[:, None])])
    products = np.einsum("in,jn->ij", motions, motions).astype(float)
    explained = np.einsum("in,n->i", motions, difference[::2, ::2].ravel())
    energy = explained @ np.linalg.pinv(products) @ explained
    return float(np.sqrt(abs(energy) / (products[0, 0] + products[3, 3] + motions.shape[1])))


def _blurred(channel: Image.Image) -> Plane:
    """A binomial filter, after which the usual resizing filters agree."""
    plane = np.asarray(channel, np.uint16)
    for _ in range(4):
        plane = plane[1:] + plane[:-1]
        plane = plane[:, 1:] + plane[:, :-1]
    return np.multiply(plane, 1 / 256, dtype=np.float32)


def _most_in_blocks(plane: Plane) -> Plane:
    for axis in (0, 1):
        plane = np.maximum.reduceat(plane, np.arange(0, plane.shape[axis], _BLOCK), axis)
    return plane


def _most_nearby(blocks: Plane) -> Plane:
    most: Plane = np.lib.stride_tricks.sliding_window_view(np.pad(blocks, 1, "edge"), (3, 3)).max((2, 3))
    return most

"""A tower's output before the projector, as grids of patches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from mtmd.config import Config
from mtmd.errors import MediaError
from mtmd.models.vision.vit import Tower
from mtmd.preprocess.batch import Batch
from mtmd.preprocess.patches import Patches, frames_of, with_geometry
from mtmd.preprocess.resizing import whole_layout
from mtmd.types import Size


class Features(NamedTuple):
    """Dense features, in the image's row-major order."""

    patches: Tensor
    """[frames, rows, cols, width], after the tower's final norm if it has one."""
    cls: Tensor | None
    """The class token, if there is one: [frames, width]."""
    layers: tuple[Tensor, ...]
    """Like `patches`, for each requested block, and before any final norm."""


def compute_features(
    tower: Tower,
    batches: Iterable[Batch],
    layer_indices: Sequence[int],
    to_device: Callable[[Tensor], Tensor] = lambda x: x,
) -> Features:
    """Run `batches`, whose frames all have one size. `to_device` is applied to each batch's results."""
    parts = []
    for batch in batches:
        last_state, hidden_states = tower(batch, layer_indices)
        cls = last_state[:0]
        if batch.config.tower.stem.leading_tokens:
            cls = torch.stack([tokens[0] for tokens in last_state.split(batch.seq_lens)])
        grids = [_reshape_to_grids(x, batch) for x in (last_state, *map(hidden_states.get, layer_indices))]
        parts.append([to_device(x) for x in (cls, *grids)])
    cls, patches, *grids = map(torch.cat, zip(*parts, strict=True))
    return Features(patches, cls if len(cls) else None, tuple(grids))


def patchify_images(pixel_values: Any, config: Config) -> Iterator[Patches]:
    """Split [batch, 3, height, width] into patches. As in a convolution, partial patches are dropped."""
    if config.is_for_sound:
        raise MediaError(f"{config.family} takes audio, not images")
    if not isinstance(pixel_values, Tensor) or not pixel_values.is_floating_point():
        kind = pixel_values.dtype if isinstance(pixel_values, Tensor) else type(pixel_values).__name__
        raise MediaError(f"pixel_values must be a tensor of normalised floats, not {kind}")
    if pixel_values.ndim != 4 or pixel_values.shape[1] != 3 or not len(pixel_values):
        raise MediaError(f"pixel_values must be [batch, 3, height, width], not {list(pixel_values.shape)}")
    side, merge_size = config.preprocessing.patch_size, config.preprocessing.merge_size
    max_side = config.tower.stem.longest_side
    rows, cols = (pixels // side for pixels in pixel_values.shape[2:])
    if not rows or not cols or rows % merge_size or cols % merge_size or max(rows, cols) > max_side:
        limit = f", of at most {max_side * side}" if max(rows, cols) > max_side else ""
        actual = list(pixel_values.shape[2:])
        raise MediaError(f"{config.family} takes sides in steps of {config.unit} pixels{limit}, not {actual}")
    size = Size(cols * side, rows * side)
    pattern = "c (row dy y) (col dx x) -> (row col dy dx) (c y x)"
    for image in pixel_values[..., : size.height, : size.width]:
        pixels = rearrange(image, pattern, dy=merge_size, dx=merge_size, y=side, x=side)
        yield with_geometry(pixels, whole_layout(config, size, size), config)


def select_main_frames(patches: Patches, config: Config) -> list[Patches]:
    """Return the frames of `patches`, without an overview tile of a different size."""
    if config.is_for_sound:
        raise MediaError("audio has no grid of patches; use encode for its tokens")
    frames = frames_of(patches, config)
    if len(frames) <= patches.grid.frames:
        return frames
    return frames[:-1] if patches.layout.segments[0] is patches.layout.main else frames[1:]


def _reshape_to_grids(x: Any, batch: Batch) -> Tensor:
    """Reshape tokens to [frames, rows, cols, width]. A merge inside the tower shrinks the grid."""
    merge_size, grid = batch.config.preprocessing.merge_size, batch.frames[0].grid
    tokens, frame_count = batch.select_patch_tokens(x), sum(frame.grid.frames for frame in batch.frames)
    side = math.isqrt(len(tokens) * merge_size**2 // (frame_count * grid.rows * grid.cols))
    pattern = "(frame row col dy dx) d -> frame (row dy) (col dx) d"
    return rearrange(tokens, pattern, frame=frame_count, col=grid.cols // merge_size, dy=side, dx=side)


def resolve_layers(layers: Any, config: Config) -> Sequence[int]:
    depth = len(config.tower.modes)
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    requested = [] if layers is None else list(layers) if isinstance(layers, Iterable) else [layers]
    for index in requested:
        if isinstance(index, bool) or not isinstance(index, Integral) or not -depth <= int(index) < depth:
            raise MediaError(f"there is no layer {index!r:.40}; the tower has {depth}, indexed from 0")
    return [int(index) % depth for index in requested]

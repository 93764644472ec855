"""A text model's input tokens, which are token IDs or tokens of an embedding, and their positions."""

from collections.abc import Iterable, Mapping
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mtmd.layers.text_rope import Position
from mtmd.models.families import VLM_FAMILIES
from mtmd.types import MediaKey, VideoFrames


class MediaToken(NamedTuple):
    """One token of an embedding."""

    media: MediaKey
    offset: int
    span: range
    """The offsets of all the embedding's tokens that are adjacent here, with no text between."""


Token = int | MediaToken
InputChunk = list[int] | Tensor
"""Token IDs, or embeddings as [tokens, width]."""


def build_input_chunks(tokens: list[Token], embeddings: Mapping[MediaKey, Tensor]) -> list[InputChunk]:
    chunks: list[InputChunk] = []
    for media, group in groupby(tokens, lambda token: token.media if isinstance(token, MediaToken) else None):
        indexes = [token.offset if isinstance(token, MediaToken) else token for token in group]
        chunks.append(indexes if media is None else embeddings[media][indexes])
    return chunks


def compute_position_ids(
    previous: list[Position], tokens: Iterable[Token], mrope_axes: int
) -> list[Position]:
    """Return the positions of `tokens`, which follow tokens with the positions `previous`.

    Under M-RoPE, a span of media tokens starts where a text token would, and spreads by time, row and column.
    The next token starts past the span's furthest corner, which is its last token's position.
    """
    if mrope_axes == 4:
        return _compute_xd_rope_positions(previous, tokens)
    positions: list[Position] = []
    last = previous[-1] if previous else (-1, -1, -1)
    for token in tokens:
        if mrope_axes and isinstance(token, MediaToken) and _continues_grid(token):
            start = last[1] - _get_grid_coordinates(token, token.offset - 1)[1]
            last = tuple(start + coordinate for coordinate in _get_grid_coordinates(token, token.offset))
        else:
            last = (max(last) + 1,) * 3
        positions.append(last)
    return positions


def _compute_xd_rope_positions(previous: list[Position], tokens: Iterable[Token]) -> list[Position]:
    """A position is the token's index, and for an image's token also its column, its row and its image."""
    positions: list[Position] = []
    for index, token in enumerate(tokens, len(previous)):
        if isinstance(token, int) or not (
            token.media.layout.main.marks.start and 0 < token.offset < token.span[-1]
        ):
            positions.append((index,) * 4)
            continue
        row, column = divmod(token.offset - 1, token.media.layout.main.shape[1] + 1)
        images = (each[3] for each in chain(reversed(positions), reversed(previous)) if each[3] != each[0])
        positions.append((index, column, row, next(images, -1) + (token.offset == 1)))
    return positions


def _continues_grid(token: MediaToken) -> bool:
    """MiniCPM-V's text model has M-RoPE, but positions an image's tokens as it does text."""
    return token.offset != token.span.start and VLM_FAMILIES[token.media.layout.family].has_grid


def _get_grid_coordinates(token: MediaToken, offset: int) -> Position:
    segment = token.media.layout.main
    frame, index_in_frame = divmod(offset - token.span.start, segment.frame_tokens)
    row, column = divmod(index_in_frame, segment.frame_shape[1])
    time_step = segment.time_step if isinstance(segment, VideoFrames) else None
    # In float32, whose rounding the model was trained with.
    return int(np.float32(frame) * np.float32(time_step or 1)), row, column

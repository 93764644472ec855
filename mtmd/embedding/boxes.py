"""From a token, or a box in the resized picture, back to the upright source's pixels."""

from collections.abc import Sequence
from numbers import Integral, Real

from mtmd.errors import MediaError
from mtmd.types import Layout, Segment, Size, Sound, StitchedTiles

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as Pillow's `crop` takes them."""


def token_box(layout: Layout, token: int) -> Box:
    if not isinstance(token, Integral) or not -layout.tokens <= token < layout.tokens:
        raise MediaError(f"there is no token {token!r}; the embedding has {layout.tokens}")
    token = int(token) % layout.tokens
    for segment in layout.segments:
        if token < segment.tokens:
            break
        token -= segment.tokens
    if isinstance(segment, Sound):
        raise MediaError("this token is sound, and has no box")
    if any(segment.marks):
        places = segment.places()
        if places[token] < 0:  # a mark shows nothing, so its box is a corner of its neighbour's
            before = [place for place in places[:token] if place >= 0]
            box = _frame_box(segment, before[-1] if before else 0)
            return _in_source(box[2:] * 2 if before else box[:2] * 2, segment, layout.source_size)
        token = places[token]
    if isinstance(segment, StitchedTiles):
        if token >= segment.frame_tokens:
            return _in_source(
                _stitched_box(segment, token - segment.frame_tokens), segment, layout.source_size
            )
        segment = segment.overview
    return _in_source(_frame_box(segment, token), segment, layout.source_size)


def source_box(layout: Layout, box: Sequence[float]) -> Box:
    if not hasattr(box, "__len__") or len(box) != 4 or not all(isinstance(edge, Real) for edge in box):
        raise MediaError(f"a box is four numbers: left, top, right and bottom, not {box!r:.80}")
    return _in_source(box, layout.main, layout.source_size)


def _frame_box(segment: Segment, token: int) -> Box:
    """Tokens are square. Where they do not fill the resized picture, it was cropped to its middle."""
    (down, across), (rows, cols) = segment.tiles, segment.frame_shape
    frame, within = divmod(token, segment.frame_tokens)
    (tile_row, tile_col), (row, col) = divmod(frame % (down * across), across), divmod(within, cols)
    width, height = segment.size
    side = min(width / (across * cols), height / (down * rows))
    left = width / 2 + side * (tile_col * cols + col - across * cols / 2)
    top = height / 2 + side * (tile_row * rows + row - down * rows / 2)
    return left, top, left + side, top + side


def _stitched_box(tiles: StitchedTiles, token: int) -> Box:
    """The token that ends a row shows nothing, so its box has no width."""
    (rows, cols), side = tiles.kept, tiles.size.height / tiles.shape[0]
    row, col = divmod(token, len(cols) + 1)
    left, top = cols.start + col, rows[row]
    return side * left, side * top, side * min(left + 1, cols.stop), side * (top + 1)


def _in_source(box: Sequence[float], segment: Segment, source: Size) -> Box:
    shown = segment.content or segment.size
    margins = [(whole - part) / 2 * segment.centred for whole, part in zip(segment.size, shown, strict=True)]
    left, top, right, bottom = (
        float(min(max((edge - margin) * source_side / side, 0), source_side))
        for edge, margin, source_side, side in zip(box, margins * 2, source * 2, shown * 2, strict=True)
    )
    return left, top, right, bottom

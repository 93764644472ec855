"""Blank page and orientation detection from pixels, without a model.

A small model detects neither: it hallucinates fluent text for an empty or an inverted page.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from einops import rearrange
from numpy.typing import ArrayLike, NDArray
from PIL import Image

Mask = NDArray[np.bool_]

_TARGET_PIXELS = 1_800_000  # about 140 dpi, which the pixel sizes below assume
_BLOCK_SIZE = 64
_STRIP_WIDTH = 128  # narrow enough that skewed lines do not overlap
_THRESHOLD_RANGE = 12, 24  # the threshold's range, from clean paper to a noisy scan
_NOISE_FACTOR = 12  # the threshold as a multiple of the median noise
_MIN_LINE_HEIGHT = 7
_MAX_LINE_HEIGHT = 96
_MARGIN = 0.08  # excludes punched holes and scanner shadows
_MIN_STROKES = 8  # a thin digit has more


class PageAnalyzer:
    """Analyzes a page's foreground: pixels that contrast with the local background, dark or light."""

    def __init__(self, page: Image.Image) -> None:
        scale = min(2, math.sqrt(_TARGET_PIXELS / math.prod(page.size)))
        width, height = size = max(1, round(page.width * scale)), max(1, round(page.height * scale))
        channels = page.resize(size, Image.Resampling.BILINEAR).split()
        contrast = np.maximum.reduce([_compute_contrast(np.asarray(c, np.int16)) for c in channels])
        threshold = np.clip(_NOISE_FACTOR * np.median(contrast[..., ::37]), *_THRESHOLD_RANGE)
        # A low threshold keeps hairlines, without which serifs would be classified as periods.
        mask = contrast > np.maximum(threshold, contrast.max(axis=2, keepdims=True) // 4)
        self._mask: Mask = rearrange(mask, "row col (y x) -> (row y) (col x)", y=_BLOCK_SIZE)[:height, :width]

    def estimate_max_letters(self) -> int:
        """Return an upper bound on the number of letters. Ruled lines add almost nothing."""
        return _count_strokes(self._mask, min_height=2)

    def is_blank(self) -> bool:
        top, left = (round(_MARGIN * side) for side in self._mask.shape)
        inside = self._mask[top : -top or None, left : -left or None]
        has_words = any(next(_iter_lines(mask), None) is not None for mask in (self._mask, self._mask.T))
        return not has_words and _count_strokes(inside, _MIN_LINE_HEIGHT) < _MIN_STROKES

    def detect_quarter_turns(self) -> int:
        """Return the counterclockwise quarter turns that make the text upright, or 0 if uncertain."""
        if not _is_text_vertical(self._mask):
            return 2 if _score_upright(self._mask) <= -1 else 0
        rotated = np.rot90(self._mask)
        if abs(score := _score_upright(rotated)) < 0.7 or _is_vertical_script(rotated):
            return 0
        return 1 if score > 0 else 3


def _compute_contrast(pixels: NDArray[np.int16]) -> NDArray[np.int16]:
    """Return each pixel's distance from its block's median, which estimates the background."""
    padded = np.pad(pixels, [(0, -side % _BLOCK_SIZE) for side in pixels.shape], mode="symmetric")
    blocks = rearrange(padded, "(row y) (col x) -> row col (y x)", y=_BLOCK_SIZE, x=_BLOCK_SIZE)
    background = np.median(blocks[..., ::13], axis=2, keepdims=True).astype(np.int16)
    return np.asarray(np.abs(blocks - background))


def _find_runs(line: ArrayLike) -> NDArray[np.int64]:
    """Return the start and end index of each run of foreground pixels."""
    return np.flatnonzero(np.diff(line, prepend=False, append=False)).reshape(-1, 2)


def _iter_bands(mask: Mask, width: int, min_height: int = _MIN_LINE_HEIGHT) -> Iterator[Mask]:
    """Split `mask` into vertical strips, and those at blank rows. Bands below `min_height` are dropped."""
    for left in range(0, mask.shape[1], width):
        strip = mask[:, left : left + width]
        yield from (strip[top:end] for top, end in _find_runs(strip.any(1)) if end - top >= min_height)


def _iter_lines(mask: Mask) -> Iterator[Mask]:
    """Yield segments of horizontal text lines."""
    for band in _iter_bands(mask, _STRIP_WIDTH):
        columns = band.any(0)
        if len(band) <= _MAX_LINE_HEIGHT and len(_find_runs(columns)) >= 3 and columns.sum() > len(band):
            yield band


def _count_strokes(mask: Mask, min_height: int) -> int:
    """Count foreground runs along rows or columns, whichever is fewer, which excludes ruled lines."""
    band_sets = (_iter_bands(oriented, _BLOCK_SIZE, min_height) for oriented in (mask, mask.T))
    return min(sum(map(_count_runs, bands)) for bands in band_sets)


def _count_runs(mask: Mask) -> int:
    return int(np.diff(mask, prepend=False, append=False).sum()) // 2


def _is_text_vertical(mask: Mask) -> bool:
    """Detect vertical text lines by their stripes. Each block has one vote, so ruled lines cannot decide."""
    padded = np.pad(mask, [(0, -side % _BLOCK_SIZE) for side in mask.shape])
    blocks = rearrange(padded, "(row y) (col x) -> (row col) y x", y=_BLOCK_SIZE, x=_BLOCK_SIZE)
    blocks = blocks[blocks.mean((1, 2)) > 0.02]
    horizontal, vertical = blocks.sum(2).var(1), blocks.sum(1).var(1)
    lines = list(_iter_lines(mask.T))
    is_text = len(lines) >= 30 or sum(line.sum() for line in lines) > 0.1 * mask.sum()  # not photo texture
    is_striped = (vertical > 1.5 * horizontal).sum() > (horizontal > 1.5 * vertical).sum()
    return bool(is_text and is_striped and 2 * sum(map(_has_uniform_gaps, lines)) < len(lines))


def _has_uniform_gaps(line: Mask) -> bool:
    """Detect a column of numbers, which also forms a stripe but has equal gaps, unlike words."""
    gaps = np.diff(_find_runs(line.any(0)).ravel())[1::2]
    return bool(gaps.min() > 2 and np.ptp(gaps) <= 2)


def _score_upright(mask: Mask) -> float:
    """Return an orientation score: 1 or more is certainly upright, and -1 or less certainly inverted.

    In nearly every script, periods and commas are low, and dots and accents high. Weak features help where
    those are scarce: ascenders outnumber descenders, except in Cyrillic; a mark inside a word is more often
    a decimal point than an apostrophe; and a page is filled from the top.
    """
    punctuation, diacritics, ascender_votes = Counter[tuple[bool, int]](), Counter[bool](), 0
    for line in (lines := list(_iter_lines(mask))):
        profile = line.sum(1)
        top, last = np.flatnonzero(profile >= 0.4 * profile.max())[[0, -1]]
        excess = profile[: max(0, top - 1)].sum() - profile[last + 2 :].sum()
        if abs(excess) > 0.015 * profile.sum():
            ascender_votes += int(np.sign(excess))
        punctuation.update(_iter_punctuation(line, top, last + 1))
        diacritics.update(_iter_diacritics(line, top, last + 1))
    # Quotation marks are detected as punctuation, but their spaces are on both sides and cancel out.
    low, high = (abs(_compute_margin(punctuation[key, 1], punctuation[key, -1])) for key in (True, False))
    middle = np.median(np.nonzero(mask)[0]) / len(mask)
    decimal_votes = _compute_margin(punctuation[True, 0], punctuation[False, 0])
    weak_scores = np.clip([ascender_votes / 4, decimal_votes / 3, (0.5 - middle) * 4], -1, 1)
    other_score = float(_compute_margin(diacritics[True], diacritics[False]) / 4 + 0.6 * weak_scores.sum())
    # Only the opening ones may be isolated, so ignore many high marks unless the other features agree.
    is_quoted = high > 0.6 * len(lines) and other_score > -0.3
    return other_score if is_quoted else other_score + _compute_margin(low, high) / 2


def _iter_diacritics(line: Mask, top: int, bottom: int) -> Iterator[bool]:
    """For each letter with a small detached part outside the line's body, yield whether that is above."""
    for start, end in _find_runs(line.any(0)):
        if len(parts := _find_runs(line[:, start:end].any(1))) == 2:
            upper, lower = parts[:, 1] - parts[:, 0]
            if (3 * upper <= lower and parts[0, 1] <= top) or (3 * lower <= upper and parts[1, 0] >= bottom):
                yield bool(upper < lower)


def _iter_punctuation(line: Mask, top: int, bottom: int) -> Iterator[tuple[bool, int]]:
    """For each small isolated mark, yield whether it is low, and the side of its space (1 is right)."""
    width, middle = line.shape[1], (top + bottom) / 2
    marks = [(0, 0), *_find_runs(line.any(0)).tolist(), (width, width)]
    for (_, before), (start, end), (after, _) in zip(marks, marks[1:], marks[2:], strict=False):
        is_isolated = before < start and end < after
        if is_isolated and end - start < 0.6 * (bottom - top) and line[:, start:end].sum() >= 3:
            rows = np.flatnonzero(line[:, start:end].any(1))
            if rows[0] > middle or rows[-1] + 1 < middle:
                gap_difference = (after - end) - (start - before)
                has_space = abs(gap_difference) > 0.25 * (bottom - top)
                yield bool(rows[0] > middle), int(np.sign(gap_difference)) if has_space else 0


def _compute_margin(positive: int, negative: int) -> int:
    """Return the signed amount by which one count exceeds twice the other."""
    return max(0, positive - 2 * negative) - max(0, negative - 2 * positive)


def _is_vertical_script(rotated: Mask) -> bool:
    """Detect vertical Chinese or Japanese on an upright page, by punctuation at the right of a column.

    Rotated Arabic or Hebrew has its punctuation there too, but far fewer strokes per letter.
    """
    lines = list(_iter_lines(rotated))
    marks = (mark for line in lines for mark in _iter_punctuation(line, 0, len(line)))
    is_right = [not is_low and side > 0 for is_low, side in marks]
    text_width = sum(int(line.any(0).sum()) for line in lines)
    crossings = sum(_count_runs(line.T) for line in lines)
    return 3 * sum(is_right) > 2 * len(is_right) and crossings > 1.8 * text_width

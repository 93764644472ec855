"""`--duplicates`: stored sketches propose crowds of items, and the files as they are now decide."""

import base64
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image, ImageChops

from mtmd.errors import MediaError
from mtmd.files import split_page
from mtmd.index.index import Index
from mtmd.index.likeness import MAX_OVERVIEW_SIDE, compute_mismatch, is_upscaled, sound_alike
from mtmd.index.sketches import GLANCE_SIDE, crowds, neighbours
from mtmd.jobs.journal.inputs import FileVersion
from mtmd.media.decoding import ReadOptions
from mtmd.media.fidelity import Fidelity, read_fidelity, read_raw_samples
from mtmd.media.opener import Opener
from mtmd.media.previews import SKETCH_SIDE, preview, sketch
from mtmd.media.reader import Picture
from mtmd.media.video import Video, open_clip
from mtmd.progress import counting_bar

_COMPARED_SIDE, _COMPARED_FRAMES, _TRIES, _MOST_TRIES = 1000, 32, 3, 8
_BLANK_LEVELS, _GLANCE_LEVELS = 4, 10  # a blank picture's range; how far a sharp copy's glance may lie
_FRAME_THUMBNAIL_SIZE = 256, 256
_TURNS = None, *Image.Transpose
# A rate makes an animation a video. On grey, white shapes on transparency show.
_OPENER = Opener(ReadOptions(backdrop="gray"), select=None, fps=1)


def copies(index: Index, numbers: Sequence[int], progress: bool | None) -> list[list[int]]:
    """Return groups of items that are each a copy of the group's first, which preserves the most."""
    places, sketches = dict[int, str](), dict[int, bytes]()
    for number, entry in zip(numbers, index.entries(numbers), strict=True):
        places[number], sketches[number] = index.place_in(entry), base64.b64decode(entry.get("sketch", ""))
    unread = dict[str, str]()

    def sketched(number: int) -> bytes:
        try:
            return sketch(preview(_OPENER.one(places[number]), ReadOptions(), 16 * SKETCH_SIDE))
        except MediaError as error:
            unread[places[number]] = str(error)
            return b""

    older = [number for number, stored in sketches.items() if len(stored) != SKETCH_SIDE**2]
    sketches |= zip(older, _mapped(sketched, older, "reading", progress), strict=True)
    known, alike = [n for n in sketches if sketches[n]], defaultdict[object, dict[str, int]](dict)
    for count, crowd in enumerate(crowds([sketches[number] for number in known])):
        for number in map(known.__getitem__, crowd):  # pages whose own text differs need no drawing
            alike[count, int(index.text_ids[number])][places[number]] = number
    compared = [crowd for crowd in alike.values() if len(crowd) > 1]
    found = list(_mapped(lambda c: _Comparison(unread).groups(c), compared, "comparing", progress))
    if unread:
        advice = "run mtmd embed again to follow files that have moved, and prune to forget the others"
        warnings.warn(f"{len(unread)} could not be compared ({unread[min(unread)]}); {advice}", stacklevel=2)
    return [group for groups in found for group in groups]


def _mapped[T](
    work: Callable[..., T], items: Sequence[object], label: str, shown: bool | None
) -> Iterator[T]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, counting_bar(label, len(items), shown) as bar:
        for result in pool.map(work, items):
            yield result
            bar.update()


class _Look(NamedTuple):
    """A first look at an item."""

    place: str
    fidelity: Fidelity
    file_size: int
    frames: int
    """0 for a still picture."""
    is_sharp: bool
    glance: bytes

    def get_rank(self) -> tuple[float, ...]:
        """Of two duplicates, the one with the higher rank is kept."""
        fidelity = self.fidelity
        return (
            fidelity.pixel_count,
            fidelity.is_high_depth,
            fidelity.page_text_hash is None,
            not fidelity.has_palette,
            fidelity.is_lossless,
            self.file_size,
        )


class _Comparison:
    """Finds the copies in one crowd. It notes in `unread` what it cannot read."""

    def __init__(self, unread: dict[str, str]) -> None:
        self._unread = unread
        self._load_overview = lru_cache(8)(_load_overview)

    def groups(self, crowd: dict[str, int]) -> list[list[int]]:
        """Compare each item with only a few larger originals, so that the time grows with the count.

        Nothing joins through a third item: a thumbnail may fit two pictures that are not each other's copy.
        """
        equal_files = {places[0]: places for places in self._equal_files(list(crowd))}
        found = (self._tried(p, partial(self._look, p)) for p in equal_files if len(equal_files) > 1)
        looks = sorted(filter(None, found), key=_Look.get_rank, reverse=True)
        groups: list[list[_Look]] = []  # by index in `looks`; the members of a group share one list
        for index, others in enumerate(neighbours([look.glance for look in looks])):
            look = looks[index]
            candidates = {groups[other][0]: groups[other] for other in others if other < index}
            original = self._tried(look.place, partial(self._original_of, look, candidates)) or look
            group = candidates.get(original, [])
            is_source = self._tried(look.place, partial(_is_group_source, look, group))
            group.insert(0 if is_source else len(group), look)
            groups.append(group)
        for first, *duplicates in {group[0].place: group for group in groups}.values():
            for duplicate in duplicates:
                equal_files[first.place] += equal_files.pop(duplicate.place)
        return [[crowd[place] for place in group] for group in equal_files.values() if len(group) > 1]

    def _equal_files(self, places: list[str]) -> list[list[str]]:
        equal, seen = defaultdict[object, list[str]](list), set[object]()
        for place in sorted(places, key=lambda place: (place.count(os.sep), len(place))):
            file, page = split_page(place)
            digest = self._tried(place, partial(_compute_digest, file))
            if digest and (item := (Path(file).stat()[1:3], page)) not in seen:  # a link is no copy
                seen.add(item)
                equal[digest, page].append(place)
        return list(equal.values())

    def _tried[T](self, place: str, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except MediaError as error:
            self._unread[place] = str(error)
            return None

    def _look(self, place: str) -> _Look | None:
        """A blank picture has nothing to confirm it by."""
        media, frame_count = _OPENER.one(place), 0
        if isinstance(media, Video):
            clip = open_clip(media, _OPENER.options)
            fidelity, frame_count = Fidelity(math.prod(clip.size), max(clip.size)), len(clip.timeline)
        else:
            fidelity = read_fidelity(cast(Picture, media), _OPENER.options)
        image = self._load_overview(place, fidelity.max_side, True)
        if not frame_count and np.ptp(np.array(image.getextrema()), axis=1).max() <= _BLANK_LEVELS:
            return None
        file_size = Path(split_page(place)[0]).stat().st_size
        is_sharp = min(image.size) >= 2 * GLANCE_SIDE
        return _Look(place, fidelity, file_size, frame_count, is_sharp, sketch(image, GLANCE_SIDE))

    def _original_of(self, look: _Look, near: Iterable[_Look]) -> _Look:
        """A small copy may fit several, so once one fits, more are tried."""
        fitting = dict[_Look, float]()
        for count, original in enumerate(each for each in near if each.frames == look.frames):
            if count >= (_MOST_TRIES if fitting else _TRIES):
                break
            if (error := self._mismatch(look, original)) < 1:
                fitting[original] = error
        return min(fitting, key=fitting.__getitem__, default=look)

    def _mismatch(self, look: _Look, original: _Look) -> float:
        turn, glance_error = _find_orientation(look, original)
        if look.is_sharp and original.is_sharp and glance_error > _GLANCE_LEVELS**2:
            return math.inf
        if look.frames:
            return _compare_videos(look, original, turn)
        fidelity, original_fidelity = look.fidelity, original.fidelity
        text_hashes = {fidelity.page_text_hash, original_fidelity.page_text_hash}
        if None not in text_hashes and len(text_hashes) > 1:
            return math.inf
        # Without resizing, lossy compression or a lower bit depth, nothing explains a difference.
        if fidelity.is_high_depth or (
            fidelity.is_lossless
            and fidelity.pixel_count == original_fidelity.pixel_count
            and not original_fidelity.is_high_depth
        ):
            return 0 if _has_equal_samples(look, original, turn) else math.inf
        error = self._compare_images(look, original, turn, to_srgb=True)
        if error < 1 or fidelity.profile_hash == original_fidelity.profile_hash:
            return error
        return self._compare_images(look, original, turn, to_srgb=False)  # many programs drop a profile

    def _compare_images(
        self, look: _Look, original: _Look, turn: Image.Transpose | None, *, to_srgb: bool
    ) -> float:
        """The cached overviews reject most pairs. The others are compared at the resolution of `look`."""
        pair, max_side = (look, original), look.fidelity.max_side
        is_lossless = all(item.fidelity.is_lossless for item in pair)
        image, other = (self._load_overview(item.place, item.fidelity.max_side, to_srgb) for item in pair)
        error = compute_mismatch(_turned(image, turn), other, is_lossless=is_lossless)
        if error >= 1 or max_side <= min(max(image.size), max(other.size)):
            return error
        image, other = (_load_image(item.place, max_side, to_srgb) for item in pair)
        return compute_mismatch(_turned(image, turn), other, is_lossless=is_lossless)


def _find_orientation(look: _Look, original: _Look) -> tuple[Image.Transpose | None, float]:
    """Return the transpose that best aligns `look` with `original`, and the glances' mean squared error."""
    ours, theirs = (Image.frombytes("L", (GLANCE_SIDE,) * 2, each.glance) for each in (look, original))
    errors = {turn: np.square(np.asarray(_turned(ours, turn), int) - theirs).mean() for turn in _TURNS}
    return min(errors.items(), key=lambda item: item[1])


def _has_equal_samples(look: _Look, original: _Look, turn: Image.Transpose | None) -> bool:
    """Whether `original` holds every sample of `look`, including those that 8-bit RGB omits."""
    pair = look, original
    image, other = (_load_image(item.place, item.fidelity.max_side, False) for item in pair)
    if _turned(image, turn) != other:
        return False
    samples, other_samples = (
        read_raw_samples(cast(Picture, _OPENER.one(item.place)), _OPENER.options) for item in pair
    )
    if look.fidelity.is_high_depth and (samples is None or len(samples.getbands()) > 1):
        return False  # Pillow drops the low bits of colour samples
    if samples is None or other_samples is None:
        return samples is None
    expected = np.asarray(other_samples)  # before any EXIF orientation, so `turn` does not apply
    return any(np.array_equal(np.asarray(_turned(samples, each)), expected) for each in _TURNS)


def _is_group_source(look: _Look, group: list[_Look]) -> bool:
    """Whether every member of `group` is `look` upscaled, or `look` decoded and saved losslessly."""

    def is_derived(member: _Look) -> bool:
        if member.fidelity.is_high_depth or member.fidelity.page_text_hash is not None:
            return False
        turn, _ = _find_orientation(member, look)
        if member.fidelity.pixel_count <= look.fidelity.pixel_count:
            is_decoded = member.fidelity.is_lossless and not look.fidelity.is_lossless
            return is_decoded and _has_equal_samples(member, look, turn)
        large, small = (_load_image(item.place, item.fidelity.max_side, False) for item in (member, look))
        return is_upscaled(_turned(large, turn), small)

    return not look.frames and look.fidelity.page_text_hash is None and all(map(is_derived, group))


def _compare_videos(look: _Look, original: _Look, turn: Image.Transpose | None) -> float:
    """Compare evenly spaced frames in full, then all as thumbnails, then the least similar in full."""
    if not sound_alike(look.place, original.place):
        return math.inf
    clip, other_clip = (open_clip(Video(item.place), _OPENER.options) for item in (look, original))

    def iter_pairs(indexes: Iterable[int]) -> Iterator[tuple[Image.Image, Image.Image]]:
        ordered = sorted(set(indexes))
        frames = (_turned(frame, turn) for frame in clip.frames(ordered))
        return zip(frames, other_clip.frames(ordered), strict=True)

    def compare_frames(indexes: Iterable[int]) -> float:
        error = 0.0
        for pair in iter_pairs(indexes):
            if (error := max(error, compute_mismatch(*pair))) >= 1:
                break
        return error

    def compare_thumbnails(pair: Iterable[Image.Image]) -> int:
        thumbnails = (frame.resize(_FRAME_THUMBNAIL_SIZE, Image.Resampling.BILINEAR) for frame in pair)
        return int(np.max(ImageChops.difference(*thumbnails).getextrema()))

    error = compare_frames(np.linspace(0, look.frames - 1, _COMPARED_FRAMES).astype(int).tolist())
    if error >= 1 or look.frames <= _COMPARED_FRAMES:
        return error
    differences = list(map(compare_thumbnails, iter_pairs(range(look.frames))))
    return max(error, compare_frames(np.argsort(differences)[-_COMPARED_FRAMES:].tolist()))


def _load_image(path: str, min_side: int, to_srgb: bool) -> Image.Image:
    return preview(_OPENER.one(path), replace(_OPENER.options, to_srgb=to_srgb), min_side)


def _load_overview(path: str, max_side: int, to_srgb: bool) -> Image.Image:
    """Return an image that is small enough to cache. `max_side` is the longer side at full resolution."""
    image = _load_image(path, min(max_side, _COMPARED_SIDE), to_srgb)
    image.thumbnail((MAX_OVERVIEW_SIDE, MAX_OVERVIEW_SIDE), reducing_gap=None)
    return image


def _turned(picture: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return picture if turn is None else picture.transpose(turn)


def _compute_digest(path: str) -> str | None:
    return FileVersion.from_path(path).with_digest(path).digest

"""One frame for each shot of a video."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from mtmd.media.timeline import Clip

_LOOKS_A_SECOND, _GLANCE = 2, (16, 16)
_NEW_SCENE, _LEAST_SECONDS = 20, 2  # a change in levels, and how often one that goes on gives a frame
_NEW_SLIDE, _AT_REST = 2, 8  # a smaller change counts once it is this many times the last step


def shots(clip: Clip) -> Iterator[tuple[float, Image.Image]]:
    """Yield the first frame, and each that differs enough from the last one yielded, with its second."""
    timeline = clip.timeline
    indexes = np.unique((timeline.times * _LOOKS_A_SECOND).astype(int), return_index=True)[1].tolist()
    kept = before = np.full((*_GLANCE, 3), 1e6)
    kept_at = -np.inf
    for second, frame in zip(timeline.times[indexes].tolist(), clip.frames(indexes), strict=True):
        now = np.asarray(frame.resize(_GLANCE, Image.Resampling.BOX), float)
        change, step = (np.sqrt(np.square(now - other).mean()) for other in (kept, before))
        is_cut = change > _NEW_SCENE and second - kept_at >= _LEAST_SECONDS
        if is_cut or change > max(_NEW_SLIDE, _AT_REST * step):
            kept, kept_at = now, second
            yield second, frame
        before = now

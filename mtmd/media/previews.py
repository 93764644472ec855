"""Small views of a picture, a page or a video, for showing and for comparing."""

from PIL import Image

from mtmd.errors import MediaError
from mtmd.media.audio import Audio
from mtmd.media.decoding import ReadOptions
from mtmd.media.reader import Drawing, Picture, opened
from mtmd.media.video import Video, open_clip
from mtmd.types import Size

SKETCH_SIDE = 16


def preview(
    media: Picture | Video | Audio, options: ReadOptions, side: int, second: float | None = None
) -> Image.Image:
    """Return a picture whose longer side is at least `side`, if it has that many pixels, and cheaply.

    Of a video it is the frame at `second`, or else the middle one.
    """
    if isinstance(media, Audio):
        raise MediaError(f"{media.name}: sound has no picture")
    if isinstance(media, Video):
        clip = open_clip(media, options)
        [frame] = clip.frames([len(clip.timeline) // 2 if second is None else clip.timeline.shown_at(second)])
        return frame
    with opened(media, options) as found:
        if isinstance(found, Drawing):
            return found.draw(side / max(found.points))
        width, height = found.stored_size
        # A side that does not divide would be rounded up, and so shift the picture.
        steps = (n for n in (8, 4, 2) if max(width, height) >= n * side and width % n == height % n == 0)
        step = next(steps, 1)
        found.draft(Size(width // step, height // step))
        return found.decode()


def sketch(picture: Image.Image, side: int = SKETCH_SIDE) -> bytes:
    """Return a square of grey levels, which resizing and recompressing leave nearly as they are."""
    return picture.convert("L").resize((side, side), Image.Resampling.BILINEAR).tobytes()

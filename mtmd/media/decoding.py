"""Opening a picture with the allowed decoders, within a size limit, and turning it upright."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import IO, NamedTuple

from PIL import BmpImagePlugin, ExifTags, IcoImagePlugin, Image, TiffImagePlugin, UnidentifiedImageError

from mtmd.errors import Hint, MediaError
from mtmd.extras import require
from mtmd.media import colour, jpeg, png, profiles
from mtmd.media.failures import damaged, decoding, unsupported
from mtmd.media.sniff import Kind, starts_like_a_picture
from mtmd.media.source import from_start

MAX_PIXELS = 178_956_970  # Pillow's own limit
# Pillow has more decoders, and EPS's starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "PPM", "JPEG2000", "TGA")  # TGA has no signature
_KNOWN = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, JPEG 2000, ICO, TGA, PPM, PDF"
_ICON, _CODESTREAM = b"\0\0\1\0", b"\xff\x4f\xff\x51"  # the second is JPEG 2000's
_LEAST_STRETCH, _MOST_STRETCH = 1.01, 8  # a smaller ratio is rounding, and a larger one a wrong tag
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ReadOptions:
    """The caller's pixel limit, and whether colours are converted to sRGB."""

    max_pixels: int = MAX_PIXELS
    to_srgb: bool = True
    backdrop: str = "white"
    """The colour that shows through transparency."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_pixels, Integral) or self.max_pixels < 1:
            raise MediaError(f"the pixel limit must be a positive whole number, not {self.max_pixels!r}")

    def check(self, size: tuple[int, int]) -> None:
        if 0 in size:
            raise MediaError("the picture has no pixels")
        if math.prod(size) > self.max_pixels:
            raise MediaError(
                f"{size[0]} x {size[1]} is {math.prod(size):,} pixels, over the limit of {self.max_pixels:,}",
                Hint("send a smaller one"),
                Hint("raise {}", "max_image_pixels"),
            )


NO_LIMIT = ReadOptions(2**62)


class Deferred(NamedTuple):
    """A picture that Pillow does not open: an array, or a rare kind of TIFF."""

    size: tuple[int, int]
    load: Callable[[], Image.Image]
    orientation: int = 1


def open_picture(file: IO[bytes], kind: Kind, options: ReadOptions) -> Image.Image:
    """Read the header, and no pixels. For a TIFF, use `tiff.open_page`."""
    if kind == "video":
        raise MediaError("this is a video, not a picture", Hint("pass it as {}", "video"))
    head = from_start(file, 16)
    if kind == "heif":
        heif = require("pillow_heif", extra="heif", purpose="a HEIC picture", error=MediaError)
        with decoding():
            image: Image.Image = heif.HeifImageFile(file)
    elif head.startswith(_ICON):
        image = _largest_icon(file, options)
    elif head.startswith(png.SIGNATURE):
        image = _identified(png.without_faulty_metadata(file))
        image.info.update(png.colour_info(file))
    else:
        image = _identified(file)
        if image.format in ("AVIF", "JPEG2000", "BMP"):
            image.info.update(profiles.missed_by_pillow(file))
    options.check(image.size)
    return image


def _identified(file: IO[bytes]) -> Image.Image:
    with decoding(), suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS)
    head = from_start(file, 4096)
    if not starts_like_a_picture(head):
        raise MediaError(f"not a picture in a known format ({_KNOWN}); any other is unsupported")
    if head.startswith(jpeg.SIGNATURE):
        jpeg.refuse_variant(from_start(file))
    elif (channels := int.from_bytes(head.partition(_CODESTREAM)[2][36:38])) > 4:
        raise unsupported(f"JPEG 2000 with {channels} channels")
    raise damaged("picture", "its header cannot be read")


def _largest_icon(file: IO[bytes], options: ReadOptions) -> Image.Image:
    """Pick an ICO file's best picture. Pillow would take the fewest colours, and decode them unchecked."""
    with decoding():
        icons = IcoImagePlugin.IcoFile(file)
        best = max(icons.entry, key=lambda entry: (entry.square, entry.color_depth))
        file.seek(best.offset)
        if file.read(8) != png.SIGNATURE:
            file.seek(best.offset)
            width, height = BmpImagePlugin.DibImageFile(file).size
            options.check((width, height // 2))  # the other half is a mask
        return icons.frame(icons.entry.index(best))


def upright_rgb(image: Image.Image, options: ReadOptions, file: IO[bytes] | None = None) -> Image.Image:
    plain = upright(image, options, file)
    return colour.on_backdrop(plain, image.info if options.to_srgb else {}, options.backdrop)


def upright(image: Image.Image, options: ReadOptions, file: IO[bytes] | None = None) -> Image.Image:
    """Return the image upright, with square pixels and 8-bit samples. It may be the image itself."""
    options.check(true_size(image))
    layout = colour.png_layout(image)
    image = _loaded(image, file)  # TIFF's and HEIC's decoders turn the picture, and then drop the tag
    plain = colour.in_plain_mode(image, colour.colour_key_alpha(image, layout, file))
    if (size := true_size(image)) != plain.size:
        plain = (plain.convert("L") if plain.mode == "1" else plain).resize(size)
    turn = _TURNS.get(_orientation(image))
    return plain if turn is None else plain.transpose(turn)


def true_size(image: Image.Image) -> tuple[int, int]:
    """Return the size with square pixels. Viewers heed a TIFF's resolution, and not a PNG's or a JPEG's."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.size
    tags = image.tag_v2
    resolution = tags.get(ExifTags.Base.XResolution), tags.get(ExifTags.Base.YResolution)
    is_turned = image.width == tags.get(ExifTags.Base.ImageLength) != tags.get(ExifTags.Base.ImageWidth)
    return with_square_pixels(image.size, *(resolution[::-1] if is_turned else resolution))


def with_square_pixels(size: tuple[int, int], across: object, down: object) -> tuple[int, int]:
    """Stretch the side with the coarser resolution, as a fax needs."""
    if isinstance(across, Real) and isinstance(down, Real) and across and down:
        ratio = float(across) / float(down)
        if _LEAST_STRETCH < ratio <= _MOST_STRETCH:
            return size[0], round(size[1] * ratio)
        if 1 / _MOST_STRETCH <= ratio < 1 / _LEAST_STRETCH:
            return round(size[0] * (1 / ratio)), size[1]
    return size


def lies_on_its_side(image: Image.Image) -> bool:
    """Whether `upright` will swap its sides. Pillow may report a TIFF's size with them already swapped."""
    stored_width = getattr(image, "tag_v2", {}).get(ExifTags.Base.ImageWidth, image.width)
    return _orientation(image) >= 5 and image.width == stored_width


def _orientation(image: Image.Image) -> int:
    try:
        stated = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own would decode it
        return int(stated) if stated in _TURNS else 1
    except Exception:  # broken EXIF leaves the picture as stored
        return 1


def _loaded(image: Image.Image, file: IO[bytes] | None) -> Image.Image:
    jpeg_file = file if image.format in ("JPEG", "MPO") else None
    try:
        with decoding():
            image.load()
        if jpeg_file and jpeg.runs_into_zeros(jpeg_file):
            raise damaged("picture", "it ends in zeros")
    except MediaError:
        if jpeg_file is None:
            raise
        jpeg.refuse_variant(data := from_start(jpeg_file))
        if (whole := jpeg.without_end_marker(data)) is None:
            raise
        return whole
    if jpeg_file and jpeg.ran_out(image, jpeg_file):
        raise damaged("picture", "its data ends before its last pixel")
    return image

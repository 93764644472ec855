"""TIFF in the layouts that scanners, microscopes and cameras write."""

import io
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import mtmd
from tests.support import level_gap, needs, noise
from tests.tools.media import saved

LEVELS = np.asarray(noise(24, 16))
ALPHA = np.asarray(noise(24, 16, seed=1))[..., :1]


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, metadata=None, **options)
    return file.getvalue()


def scaled(levels, dtype):
    white = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return (levels * (white / 255)).astype(dtype)


@needs("imagecodecs")
@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("channels", ["L", "LA", "LX", "RGB", "RGBA", "RGBX", "CMYK"])
def test_every_depth_in_every_layout(channels, planes, compression):
    colours = LEVELS[..., :1] if channels[0] == "L" else LEVELS
    stored = np.dstack([colours, ALPHA]) if channels[-1] in "AX" else colours
    options = {"photometric": "minisblack" if channels[0] == "L" else "rgb", "compression": compression}
    options["extrasamples"] = {"A": ["unassalpha"], "X": ["unspecified"]}.get(channels[-1])
    if channels == "CMYK":
        stored, options["photometric"] = np.dstack([255 - colours, 0 * ALPHA]), "separated"
    if channels != "L":
        stored = np.moveaxis(stored, -1, 0) if planes == "separate" else stored
        options["planarconfig"] = planes
    opacity = ALPHA / 255 if channels[-1] == "A" else 1
    expected = np.broadcast_to(colours * opacity + 255 * (1 - opacity), LEVELS.shape).round()
    for dtype in ("u1", "u2", "u4", "f2", "f4", "f8"):
        for order, big in (("<", False), (">", False), ("<", True), (">", True)):
            data = tiff(scaled(stored.squeeze(), dtype), byteorder=order, bigtiff=big, **options)
            assert level_gap(mtmd.read_image(data), expected).max() <= 1, (dtype, order, big)


def test_premultiplied_alpha_white_as_zero_and_palettes():
    big = {"byteorder": ">", "bigtiff": True}
    half = np.full((2, 2, 4), [0.25, 0, 0.5, 0.5], np.float32)
    picture = mtmd.read_image(tiff(half, photometric="rgb", extrasamples=["assocalpha"]))
    assert level_gap(picture.getpixel((0, 0)), (191, 127, 255)).max() <= 1
    bits = LEVELS[..., 0] > 127
    assert np.array_equal(mtmd.read_image(tiff(bits, photometric="miniswhite", **big)).convert("1"), ~bits)
    palette = np.asarray(noise(256, 1))[0]
    data = tiff(LEVELS[..., 0], photometric="palette", colormap=palette.T.astype("u2") * 257, **big)
    assert np.array_equal(mtmd.read_image(data), palette[LEVELS[..., 0]])


@pytest.mark.parametrize("dtype", ["u1", "f8"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(
    ("resolution", "size"), [((200, 100), (192, 128)), ((100, 150), (288, 64)), ((300, 1), (192, 64))]
)
def test_true_proportions_from_the_header(encoder, dtype, orientation, resolution, size):
    stored = Image.linear_gradient("L").resize((192, 64))
    data = tiff(
        scaled(np.asarray(stored), dtype), resolution=resolution, extratags=[(274, 3, 1, orientation)]
    )
    (expected := stored.resize(size).convert("RGB")).getexif()[274] = orientation
    expected = ImageOps.exif_transpose(expected)
    for form in [data, Image.open(io.BytesIO(data))] if dtype == "u1" else [data]:
        assert encoder.count_tokens(form) == len(encoder.encode(expected))
        assert level_gap(mtmd.read_image(form), expected).max() <= 1
    with pytest.raises(mtmd.MediaError, match="over the limit"):
        mtmd.read_image(data, max_pixels=size[0] * size[1] - 1)


def test_counts_and_limits_need_no_samples(encoder, monkeypatch):
    data = tiff(np.zeros((96, 160, 3), "f4"), photometric="rgb", compression="zlib", tile=(512, 512))
    monkeypatch.setattr(tifffile.TiffPage, "asarray", None)
    assert encoder.count_tokens(data) == 15
    with pytest.raises(mtmd.MediaError, match=r"512 x 512 .* over the limit"):
        mtmd.read_image(data, max_pixels=20_000)


def test_pages_of_different_layouts():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for dtype in ("f4", "u1", "u4"):
            writer.write(scaled(LEVELS, dtype), photometric="rgb")
    assert [level_gap(mtmd.read_image(page), LEVELS).max() for page in mtmd.pages(file)] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("share", [0.002, 0.3, 0.6, 0.9])
def test_a_cut_file_loses_no_page_in_silence(share, caplog):
    several = saved(noise(64, 64), "TIFF", save_all=True, append_images=[noise(64, 64)] * 2)
    floats = [tiff(scaled(LEVELS, "f4"), photometric="rgb", compression=way) for way in (None, "zlib")]
    for data in (several, *floats):
        with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
            list(map(mtmd.read_image, mtmd.pages(data[: int(len(data) * share)])))
    assert not caplog.records


def test_sensor_data_below_a_preview_is_raw():
    """As Nikon and Sony write it, with no tag that says DNG."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(LEVELS, photometric="rgb", subfiletype=1, subifds=1)
        writer.write(np.zeros((64, 96), "u2"), photometric="cfa")
    with pytest.raises(mtmd.MediaError, match="RAW"):
        mtmd.read_image(file)


def test_what_is_not_read_is_named():
    none, unknown = (b"\x03\x01\x03\0\x01\0\0\0" + code.to_bytes(2, "little") for code in (1, 4321))
    for data, cause in (
        (tiff(LEVELS).replace(none, unknown), "compression 4321 is unsupported"),
        (tiff(np.zeros((8, 8), "c8")), "COMPLEXIEEEFP samples is unsupported"),
        (tiff(np.zeros((8, 8, 9), "u2"), photometric="minisblack", planarconfig="contig"), "9 channels"),
        (tiff(LEVELS.astype("f4"), photometric="rgb"), "outside 0 to 1"),
    ):
        with pytest.raises(mtmd.MediaError, match=cause):
            mtmd.read_image(data)


@needs("imagecodecs")
def test_only_rare_layouts_need_the_extra(monkeypatch):
    common, rare = (tiff(scaled(LEVELS, kind), photometric="rgb", compression="lzw") for kind in ("u2", "f4"))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert np.array_equal(mtmd.read_image(common), LEVELS)
    with pytest.raises(mtmd.MediaError, match=r"LZW.*\[tiff\]"):
        mtmd.read_image(rare)

"""Colour profiles and HDR, against the matrices and levels that their standards publish."""

import io
import itertools
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

import mtmd
from mtmd.media.decoding import ReadOptions
from mtmd.media.video import open_clip
from tests.support import CAT, level_gap, needs, noise
from tests.tools.media import png_chunk, saved

# Linear light into sRGB's, from CSS Color 4, and from BT.709 into BT.2020, from BT.2087.
FROM_P3 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
FROM_PROPHOTO = np.array([[2.0344, -0.7276, -0.3068], [-0.2288, 1.2317, -0.0029], [-0.0086, -0.1533, 1.1618]])
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
COLOURS = np.array(
    [(180, 90, 70), (100, 150, 90), (80, 100, 180), (128, 128, 128), (200, 170, 100), (0, 0, 0)]
)
PQ, HLG = 16, 18


def linear(levels):
    return np.where(levels > 10.3, ((levels / 255 + 0.055) / 1.055) ** 2.4, levels / 255 / 12.92)


def srgb(light):
    return 255 * np.where(
        light > 0.0031308, 1.055 * light.clip(0, 1) ** (1 / 2.4) - 0.055, 12.92 * light.clip(0)
    )


def bars(colours):
    return np.asarray(colours)[None].repeat(32, 0).repeat(32, 1)


def middles(picture):
    return np.asarray(picture)[16, 16::32]


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(65536 * number) for number in numbers))


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, body in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(body))
        data += body
    head = struct.pack(">I4xI12s12x4s28x", start + len(data), 0x02100000, kind + space + connection, b"acsp")
    return (head + fixed(0.9642, 1, 0.8249)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def rgb_profile(colorants, curve):
    tags = {
        b"%cXYZ" % name: b"XYZ \0\0\0\0" + fixed(*xyz) for name, xyz in zip(b"rgb", colorants, strict=True)
    }
    return profile(b"RGB ", tags | {b"%cTRC" % name: curve for name in b"rgb"})


def gamma(power):
    return b"para" + bytes(8) + fixed(power)


P3 = rgb_profile(
    [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
    b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045),
)
PROPHOTO = rgb_profile([(0.7977, 0.288, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)], gamma(1.8))
GREY = profile(b"GRAY", {b"kTRC": gamma(1.8)})
# A press whose cyan prints as a grey of L* = 50.2: sRGB's level 119.
PRESS = b"".join(
    bytes([0 if k else 128 if c else 255, 128, 128]) for c, *_, k in itertools.product((0, 1), repeat=4)
)
PRESS = (
    b"mft1\0\0\0\0\4\3\2\0" + fixed(*np.eye(3).flat) + bytes(range(256)) * 4 + PRESS + bytes(range(256)) * 3
)
CMYK = profile(b"CMYK", {b"A2B0": PRESS}, b"prtr", b"Lab ")
PICTURE, SEEN_IN_P3 = Image.fromarray(bars(COLOURS).astype(np.uint8)), srgb(linear(COLOURS) @ FROM_P3.T)


def with_profile(kind, picture, icc):
    if kind == "HEIC":
        import pillow_heif

        pillow_heif.from_pillow(picture).save(file := io.BytesIO(), icc_profile=icc, quality=95)
        return file.getvalue()
    if kind == "BMP":
        plain = saved(picture, kind)
        header = (
            b"\x7c"
            + plain[15:54]
            + bytes(16)
            + b"DEBM"
            + bytes(52)
            + struct.pack("<3I", len(plain) + 70, len(icc), 0)
        )
        return plain[:10] + struct.pack("<I", 138) + header + plain[54:] + icc
    if kind == "JPEG2000":
        plain, box = saved(picture, kind), struct.pack(">I", 11 + len(icc)) + b"colr\2\0\0" + icc
        outer, inner = plain.index(b"jp2h") - 4, plain.index(b"colr") - 4
        length = struct.pack(">I", int.from_bytes(plain[outer : outer + 4]) + len(box) - 15)
        return plain[:outer] + length + plain[outer + 4 : inner] + box + plain[inner + 15 :]
    if kind == "16-bit TIFF":
        planes, file = np.moveaxis(np.array(picture, np.uint16) * 257, -1, 0), io.BytesIO()
        tifffile.imwrite(file, planes, photometric="rgb", planarconfig="separate", iccprofile=icc)
        return file.getvalue()
    if kind == "large PNG":
        kind, icc = "PNG", icc + bytes(3_000_000)
    return saved(picture, kind, icc_profile=icc, **({} if kind == "TIFF" else {"quality": 95}))


KINDS = ["JPEG", "PNG", "large PNG", "WEBP", "AVIF", "TIFF", "16-bit TIFF", "JPEG2000", "BMP"]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("HEIC", marks=needs("pillow_heif"))])
def test_wide_gamuts_in_any_container(kind):
    for icc, expected in ((P3, SEEN_IN_P3), (PROPHOTO, srgb((COLOURS / 255) ** 1.8 @ FROM_PROPHOTO.T))):
        data = with_profile(kind, PICTURE, icc)
        stored = middles(mtmd.read_image(data, to_srgb=False))
        assert level_gap(stored, COLOURS).max() <= 2
        seen = srgb(linear(stored) @ FROM_P3.T if icc is P3 else (stored / 255) ** 1.8 @ FROM_PROPHOTO.T)
        assert (
            level_gap(middles(mtmd.read_image(data)), seen.round()).max()
            <= 2
            < level_gap(expected, stored).max()
        )


def test_a_pil_picture_is_converted_once_by_every_route(encoder):
    data = with_profile("PNG", PICTURE, P3)
    expected = encoder.encode(mtmd.read_image(data)).values
    for form in (data, Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data)).copy()):
        assert encoder.encode(form).values.equal(expected)
        assert next(encoder.encode_many([form])).values.equal(expected)


def test_grey_cmyk_palettes_and_alpha():
    def seen(picture, icc, kind="PNG"):
        return mtmd.read_image(with_profile(kind, picture, icc)).getpixel((0, 0))

    grey, colour = srgb(np.full(3, 100 / 255) ** 1.8), SEEN_IN_P3[0]
    for ours, expected in (
        (seen(Image.new("L", (8, 8), 100), GREY), grey),
        (seen(Image.new("I;16", (8, 8), 25700), GREY), grey),
        (seen(Image.new("LA", (8, 8), (100, 51)), GREY), 204 + grey / 5),
        (seen(PICTURE.quantize(6), P3), colour),
        (seen(Image.new("RGBA", (8, 8), (*COLOURS[0], 51)), P3), 204 + colour / 5),
        (seen(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), CMYK, "JPEG"), [119] * 3),
        (seen(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), CMYK, "TIFF"), [119] * 3),
    ):
        assert ours == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize(
    "icc",
    [
        Image.open(CAT).info["icc_profile"],
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"no profile",
        P3[:200],
        GREY,
        CMYK,
    ],
    ids=["HP's sRGB", "Little CMS's sRGB", "junk", "cut", "grey", "CMYK"],
)
def test_a_profile_that_is_srgb_or_does_not_fit_changes_no_bit(icc):
    assert mtmd.read_image(saved(noise(500, 500), "PNG", icc_profile=icc)) == noise(500, 500)


@pytest.mark.parametrize("kind", ["PNG", "AVIF", pytest.param("HEIC", marks=needs("pillow_heif"))])
def test_code_points_in_place_of_a_profile(kind):
    if kind == "HEIC":
        import pillow_heif

        points = {"color_primaries": 12, "transfer_characteristics": 13}
        pillow_heif.from_pillow(PICTURE).save(file := io.BytesIO(), quality=95, **points)
        data = file.getvalue()
    elif kind == "AVIF":
        data = saved(PICTURE, kind, quality=95).replace(b"nclx\0\1", b"nclx\0\x0c")
    else:
        data = (plain := saved(PICTURE, kind))[:33] + png_chunk(b"cICP", bytes([12, 13, 0, 1])) + plain[33:]
    assert level_gap(middles(mtmd.read_image(data)), SEEN_IN_P3).max() <= 3


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def hlg(nits):
    luminance = (nits @ [0.2627, 0.678, 0.0593])[:, None].clip(1e-9)
    scene = nits / 1000 * (luminance / 1000) ** (-1 / 6)
    bright = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
    return np.where(scene > 1 / 12, bright, np.sqrt(3 * scene))


def hdr_frame(signals, transfer, to_srgb=True):
    """Return these colours as they are seen in ten-bit HEVC, as a phone records it."""
    import av

    luma = signals @ [0.2627, 0.678, 0.0593]
    chroma = 512 + 896 * (signals[:, [2, 0]] - luma[:, None]) / [1.8814, 1.4746]
    planes = [bars(64 + 876 * luma), bars(chroma[:, 0])[::2, ::2], bars(chroma[:, 1])[::2, ::2]]
    frame = av.VideoFrame(32 * len(signals), 32, "yuv420p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.pad(values.round(), ((0, 0), (0, plane.line_size // 2 - plane.width))).astype("<u2"))
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream(
            "libx265", rate=10, options={"x265-params": "lossless=1:bframes=0:log-level=none"}
        )
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
        for tagged in (encoder, frame):
            tagged.color_primaries, tagged.colorspace, tagged.color_trc = 9, 9, transfer
        container.mux(stream.encode(frame) + stream.encode())
    return middles(*open_clip(mtmd.Video(file), ReadOptions(to_srgb=to_srgb)).frames([0]))


@needs("av")
@pytest.mark.parametrize(("transfer", "signal"), [(PQ, pq), (HLG, hlg)], ids=["PQ", "HLG"])
def test_hdr_video_is_tone_mapped(transfer, signal):
    colours = COLOURS * 0.85  # under the knee
    signals = signal(203 * linear(colours) @ TO_BT2020.T)
    assert level_gap(hdr_frame(signals, transfer), colours).max() <= 4
    assert level_gap(hdr_frame(signals, transfer, to_srgb=False), 255 * signals).max() <= 3

    nits = np.array([100, 150, 203, 300, 500, 1000.0])  # BT.2390's curve, from 1,000 to 203
    white = pq(203) / pq(1000)
    knee = 1.5 * white - 0.5
    t = (pq(nits) / pq(1000) - knee) / (1 - knee)
    mapped = (
        (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * white
    )
    shown = np.interp(mapped * pq(1000), pq(np.arange(204.0)), np.arange(204) / 203)
    assert level_gap(hdr_frame(signal(nits[:, None].repeat(3, 1)), transfer)[:, 1], srgb(shown)).max() <= 2

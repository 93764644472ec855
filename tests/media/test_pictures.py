"""The model sees what a person sees when they open the file."""

import base64
import io
import os
import shutil
import struct
import threading
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile

import mtmd
from tests.support import CAT, INPUTS, SUITES, WIDE, level_gap, needs, needs_suites, noise, relative_error
from tests.tools.media import png_chunk, saved

EXAMPLES = sorted(path.name for path in INPUTS.iterdir() if path.is_file())
LOSSY = ("cmyk.jpg", "exif-6.jpg", "phone.heic", "photo.avif")
REFUSED = {
    "900-megapixels.png": "too many pixels",
    "empty.png": "empty",
    "error-page.jpg": "HTML page",
    "lfs-pointer.png": "Git LFS pointer",
    "truncated.jpg": "truncated",
    "absent.png": "no such file",
    ".": "a directory",
}
UNDOING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
UNDOING |= {7: "TRANSVERSE", 8: "ROTATE_270"}


@needs_suites
def test_pngsuite():
    expected = np.load(SUITES / "pngsuite" / "expected.npz")
    paths = {name: SUITES / "pngsuite" / f"{name.removesuffix('.png')}.png" for name in expected.files}
    assert len(paths) == 161
    assert [
        name for name, path in paths.items() if level_gap(mtmd.read_image(path), expected[name]).max() > 2
    ] == []


@needs_suites
@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_exif_suite(orientation):
    upright, turned = (
        mtmd.read_image(SUITES / "exif-orientation" / f"Landscape_{n}.jpg") for n in (1, orientation)
    )
    assert level_gap(turned, upright).mean() < 4  # each has its own digit drawn on it


@needs("pillow_heif")
@pytest.mark.filterwarnings("ignore:.*animated")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_looks_as_expected_by_every_route(name, encoder, shell, tiny_gguf, tmp_path):
    gap = level_gap(
        mtmd.read_image(INPUTS / name), Image.open(INPUTS / "expected" / f"{name}.png").convert("RGB")
    )
    assert gap.mean() < 3 if name in (*LOSSY, "really-webp.jpg") else gap.max() <= 1
    expected = encoder.encode(mtmd.read_image(INPUTS / name))
    assert torch.equal(encoder.encode(INPUTS / name).values, expected.values)
    assert encoder.count_tokens(INPUTS / name) == len(expected)
    shell("mtmd", "embed", INPUTS / name, "-m", tiny_gguf, "-o", tmp_path / "x.npy", "--precision", "float32")
    assert relative_error(np.load(tmp_path / "x.npy"), expected) < 1e-5


@needs("llama_cpp")
@needs("pillow_heif")
@pytest.mark.filterwarnings("ignore:.*animated")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_command_sees_what_the_reader_sees(name, mimo_chat, shell, tiny_gguf, text_gguf):
    flags = "-m", text_gguf, "--mmproj", tiny_gguf, "--precision", "float32", "--temp", 0, "-n", 8
    expected = mimo_chat.generate("What?", mtmd.read_image(INPUTS / name), max_new_tokens=8).text
    assert shell("mtmd-cli", INPUTS / name, "What?", *flags)[:2] == (0, f"{expected}\n")


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_a_refusal_names_the_file_and_the_cause_by_every_route(
    name, cause, encoder, shell, tiny_gguf, tmp_path
):
    path = INPUTS / "refused" / name
    for function in (mtmd.read_image, encoder.encode):
        with pytest.raises(mtmd.MediaError, match=f"{path.name}: .*{cause}"):
            function(path)
    commands = [
        ["mtmd-cli", path, "What?"],
        ["mtmd", "embed", path, "-m", tiny_gguf, "-o", tmp_path / "x.npy"],
    ]
    for command in commands[: 1 if path.is_dir() else 2]:  # embed takes folders
        code, out, err = shell(*command)
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_every_form_gives_equal_embeddings_and_stays_unchanged(encoder):
    data, image = WIDE.read_bytes(), Image.open(WIDE).convert("RGB")
    array, tensor = np.array(image), torch.from_numpy(np.array(image)).permute(2, 0, 1)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    expected = encoder.encode(WIDE).values
    with WIDE.open("rb") as file:
        file.seek(7)
        forms = [str(WIDE), data, bytearray(data), file, image, Image.open(WIDE), url, array, array / 255]
        for form in [*forms, array.transpose(2, 0, 1), tensor, (tensor / 255).requires_grad_()]:
            assert encoder.count_tokens(form) == 70
            assert torch.equal(encoder.encode(form).values, expected)
        assert file.tell() == 7
    assert np.array_equal(array, image)
    assert mtmd.read_image(image) is not image


def test_a_pipe_is_read_once(shell, tiny_gguf, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(WIDE.read_bytes(),), daemon=True).start()
    assert shell("mtmd", "embed", pipe, "-m", tiny_gguf, "-o", tmp_path / "x.npy")[0] == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", pytest.param("HEIC", marks=needs("pillow_heif"))]
)
def test_orientation_in_any_container(encoder, kind, orientation):
    upright = mtmd.read_image(CAT).resize((160, 96))
    stored = upright.transpose(Image.Transpose[UNDOING[orientation]]) if orientation > 1 else upright
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind == "HEIC":
        import pillow_heif

        pillow_heif.from_pillow(stored).save(file := io.BytesIO(), exif=exif.tobytes(), quality=90)
        forms = [file.getvalue()]
    else:
        data = saved(stored, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95}))
        forms = [data, Image.open(io.BytesIO(data))]
    for form in forms:
        assert encoder.count_tokens(form) == 15
        assert level_gap(mtmd.read_image(form), upright).mean() < 4
        assert level_gap(mtmd.read_image(mtmd.read_image(form)), upright).mean() < 4
        assert encoder.encode(form).grid == (1, 6, 10)


def turned_files():
    """A wide picture that is shown tall, with the turn stated in each place where it may be."""
    picture, exif = noise(200, 60), Image.Exif()
    exif[274], xmp, plain = 6, b'<x tiff:Orientation="6"/>', saved(picture, "PNG")
    chunks = {
        "eXIf": png_chunk(b"eXIf", exif.tobytes()[6:]),
        "XMP": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
        "text": png_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n32\n" + exif.tobytes().hex().encode()),
    }
    for name, chunk in chunks.items():
        for when, at in (("early", 33), ("late", -12)):
            yield pytest.param(plain[:at] + chunk + plain[at:], id=f"PNG {when} {name}")
    for kind in ("JPEG", "WEBP", "AVIF", "TIFF"):
        yield pytest.param(saved(picture, kind, exif=exif.tobytes()), id=kind)
    yield pytest.param(saved(picture, "WEBP", xmp=xmp), id="WEBP XMP")
    yield pytest.param(saved(picture, "TIFF", tiffinfo={700: xmp}), id="TIFF XMP")
    planes, tag = np.moveaxis(np.array(picture), -1, 0), (274, "H", 1, 6, True)
    tifffile.imwrite(
        file := io.BytesIO(), planes, photometric="rgb", planarconfig="separate", extratags=[tag]
    )
    yield pytest.param(file.getvalue(), id="TIFF planes")


@pytest.mark.parametrize("data", list(turned_files()))
def test_the_count_follows_a_turn_wherever_it_is_stated(tiny, data):
    encoder = mtmd.load(tiny("llava_next")[0])
    tall = len(encoder.encode(noise(60, 200)))
    assert tall != encoder.count_tokens(noise(200, 60))
    for form in (data, Image.open(io.BytesIO(data))):
        assert encoder.count_tokens(form) == len(encoder.encode(form)) == encoder.count_tokens(form) == tall


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "LA", "PA", "RGBA", "YCbCr"])
def test_modes(mode):
    image = Image.new("L", (4, 2), 0)
    image.paste(255, (0, 0, 2, 2))
    assert level_gap(mtmd.read_image(image.convert(mode)), image.convert("RGB")).max() <= 1


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La"])
def test_alpha_is_composited_on_white(mode):
    image = Image.new("LA", (1, 1), (0, 64)).convert(mode.upper()).convert(mode)
    assert mtmd.read_image(image).getpixel((0, 0)) == (191, 191, 191)


@pytest.mark.parametrize(
    ("order", "kind"), [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"), ("<u2", "PPM")]
)
def test_16_bit_grey_is_scaled(order, kind):
    image = Image.fromarray(np.array([[0, 257 * 3, 257 * 128, 65535]], order))
    for form in (image, saved(image, kind)):
        assert np.asarray(mtmd.read_image(form))[0, :, 0].tolist() == [0, 3, 128, 255]


def png(depth, colour_type, width, row, key):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0))
    body = png_chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) + png_chunk(
        b"IDAT", zlib.compress(b"\0" + row)
    )
    return b"\x89PNG\r\n\x1a\n" + header + body + png_chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("file", "reds"),
    [
        (png(1, 0, 2, b"\x40", [0]), [0, 255]),  # on black, since the rest is white
        (png(2, 0, 4, bytes([0b00011011]), [1]), [0, 255, 170, 255]),
        (png(4, 0, 2, b"\x12", [2]), [17, 255]),
        (png(16, 0, 2, struct.pack(">2H", 0x1000, 0x1001), [0x1001]), [16, 255]),
        (png(16, 2, 2, struct.pack(">6H", 0x1000, 0, 0, 0x1001, 0, 0), [0x1001, 0, 0]), [16, 255]),
    ],
    ids=["1", "2", "4", "16", "48"],
)
def test_a_colour_key_at_any_depth(file, reds):
    for form in (file, *[Image.open(io.BytesIO(file))] * 2):
        assert np.asarray(mtmd.read_image(form))[0, :, 0].tolist() == reds


def test_a_colour_profile_is_applied_unless_declined(tiny_gguf, shell, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    Image.new("RGB", (96, 96), "red").save(path := tmp_path / "a.png", icc_profile=red_for_blue)
    assert mtmd.read_image(path, to_srgb=False).getpixel((0, 0)) == (255, 0, 0)
    assert level_gap(mtmd.read_image(path).getpixel((0, 0)), (0, 0, 255)).max() <= 2
    shell("mtmd", "embed", path, "-m", tiny_gguf, "-o", tmp_path / "x.npy", "--to-srgb")
    expected = mtmd.load(tiny_gguf).encode(mtmd.read_image(path))
    assert relative_error(np.load(tmp_path / "x.npy"), expected) == 0
    assert relative_error(mtmd.load(tiny_gguf).encode(path), expected) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_content_decides_and_not_the_name(tmp_path, kind):
    (tmp_path / "фото, 猫 1.PDF").write_bytes(saved(Image.new("RGB", (8, 6), "blue"), kind))
    assert level_gap(mtmd.read_image(tmp_path / "фото, 猫 1.PDF"), Image.new("RGB", (8, 6), "blue")).max() < 6


@needs("llama_cpp")
def test_a_name_with_commas_and_special_tokens_stays_a_name(shell, tiny_gguf, text_gguf, tmp_path):
    path = shutil.copy(WIDE, tmp_path / "a, b <|im_end|> 猫.png")
    flags = "-m", text_gguf, "--mmproj", tiny_gguf, "--precision", "float32", "--temp", 0, "-n", 10
    assert shell("mtmd-cli", "--image", path, "-p", "Compare them.", *flags)[:2] == (0, "goshoshosh\n")


@pytest.mark.parametrize(("kind", "cause"), [("EPS", "PostScript"), ("PCX", "known format")])
def test_only_listed_decoders_run(kind, cause):
    with pytest.raises(mtmd.MediaError, match=cause):
        mtmd.read_image(saved(noise(8, 8), kind))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame_and_a_warning(kind):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    with pytest.warns(UserWarning, match="mtmd.Video"):
        assert (
            level_gap(mtmd.read_image(saved(red, kind, save_all=True, append_images=[blue])), red).max() < 4
        )


@pytest.mark.parametrize("size", [(1, 1), (257, 27), (31, 639), (20000, 40)])
@pytest.mark.parametrize("most", [None, 50])
def test_extreme_shapes(encoder, size, most):
    embedding = encoder.encode(noise(*size), max_tokens=most)
    assert min(embedding.grid[1:]) >= 2
    assert len(embedding) == encoder.count_tokens(noise(*size), max_tokens=most) <= (most or 8192)


def test_a_48_megapixel_photo_is_scaled_to_the_budget(encoder):
    embedding = encoder.encode(saved(Image.new("RGB", (8000, 6000), "teal"), "JPEG"), max_tokens=300)
    assert (embedding.source_size, len(embedding)) == ((8000, 6000), 300)


def test_limits_and_counts_come_from_the_header(tiny_gguf, encoder, monkeypatch, shell, tmp_path):
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert encoder.count_tokens(CAT) == 126
    with pytest.raises(mtmd.MediaError, match="135,300 pixels, over the limit of 100,000"):
        mtmd.read_image(CAT, max_pixels=100_000)
    with pytest.raises(mtmd.MediaError, match="over the limit"):
        mtmd.load(tiny_gguf, max_image_pixels=100_000).encode(CAT)
    assert "over the limit" in shell("mtmd-cli", CAT, "What?", "--max-image-pixels", 100_000)[2]


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (1, 5, 7), (5, 7, 3), (3, 5, 7), (5, 7, 4)])
def test_array_layouts(shape):
    assert np.array_equal(mtmd.read_image(np.full(shape, 255, np.uint8)), np.full((5, 7, 3), 255))


@pytest.mark.parametrize(
    ("media", "advice"),
    [
        (np.zeros((3, 50, 3), np.uint8), "first or last; pass a PIL image"),
        (np.zeros((2, 5, 5, 3), np.uint8), "pass HW, HWC or CHW"),
        (np.zeros((0, 5), np.uint8), "pass HW, HWC or CHW"),
        (np.full((5, 5), 255.0), "from 0 to 1"),
        (torch.full((3, 5, 5), -0.1), "from 0 to 1"),
        (np.full((5, 5), np.nan), "NaN"),
        (np.zeros((5, 5), np.int64), "pass uint8"),
        (Image.new("F", (5, 5), 300.0), "scale it to 8 bits"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (None, "not a picture"),
        (io.StringIO(), "'rb'"),
        ("https://example.com/cat.png", "download the file first"),
        ("data:image/png;base64,@@", "base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_cannot_be_read_says_what_to_pass(encoder, media, advice):
    with pytest.raises(mtmd.MediaError, match=advice):
        encoder.encode(media)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(EXAMPLES),
    st.dictionaries(st.integers(0, 600), st.integers(0, 255), max_size=4),
    st.integers(1, 15000),
)
def test_random_damage_gives_a_picture_or_a_media_error(name, damage, length):
    data = bytearray((INPUTS / name).read_bytes())
    for offset, value in damage.items():
        data[offset] = value
    try:
        outcome = mtmd.read_image(data[:length], max_pixels=10**6).mode
    except mtmd.MediaError as error:
        outcome = str(error)
    assert outcome == "RGB" or (outcome.startswith("the given bytes: ") and "a bug" not in outcome)


@pytest.mark.parametrize(("fill", "background"), [("white", (0, 0, 0)), ("red", (255, 255, 255))])
def test_background_keeps_shapes_on_transparency_visible(fill, background):
    icon = Image.new("RGBA", (32, 32))
    icon.paste(fill, (8, 8, 24, 24))
    image = mtmd.read_image(saved(icon, "PNG"))
    assert image.getpixel((0, 0)) == background
    assert image.getpixel((16, 16)) == icon.getpixel((16, 16))[:3]

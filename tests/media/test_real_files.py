"""Sound files that are a little odd are read, and no refusal gives a false cause."""

import base64
import gzip
import io
import re
import shutil
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

import mtmd
from mtmd.media import colour
from mtmd.media.sniff import sniff
from mtmd.media.source import named
from tests.support import CAT, INPUTS, level_gap, needs, noise
from tests.tools.media import pdf_bytes, png_chunk, saved

REPORTED = INPUTS / "reported"
PICTURES = sorted(path.stem for path in (REPORTED / "expected").iterdir() if "webm" not in path.name)
PHOTO = Image.open(CAT).convert("RGB").resize((96, 64))
JPEGS = [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"subsampling": 0, "optimize": True}]


@needs("pypdfium2")
@pytest.mark.parametrize("name", PICTURES)
def test_a_reported_file_looks_as_expected(name, encoder):
    picture, expected = mtmd.read_image(REPORTED / name), Image.open(REPORTED / "expected" / f"{name}.png")
    assert picture.size == pytest.approx(expected.size, abs=1)
    assert level_gap(picture.resize(expected.size), expected.convert("RGB")).mean() < 1
    assert encoder.count_tokens(REPORTED / name, max_tokens=200) == len(
        encoder.encode(REPORTED / name, max_tokens=200)
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG2000", {}),
        ("JPEG2000", {"no_jp2": True}),
        ("TGA", {}),
        ("TGA", {"rle": True}),
        ("ICO", {}),
        ("ICO", {"bitmap_format": "bmp"}),
    ],
)
def test_more_formats(kind, options):
    (picture := noise(64, 64).convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 9, 9))
    (expected := noise(64, 64)).paste("white", (0, 0, 9, 9))
    data = saved(picture, kind, **options)
    assert np.array_equal(mtmd.read_image(data), expected)
    with pytest.raises(mtmd.MediaError, match="over the limit"):
        mtmd.read_image(data, max_pixels=4000)
    with pytest.raises(mtmd.MediaError, match="truncated"):
        mtmd.read_image(data[: len(data) * 3 // 4])


def test_a_tgas_unused_fourth_byte_is_no_alpha():
    assert mtmd.read_image(saved(Image.new("RGBA", (4, 4), (9, 8, 7, 0)), "TGA")).getpixel((0, 0)) == (
        9,
        8,
        7,
    )


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize(
    "trailer", [b"", bytes(999), b"SEFH trailer " * 99, b"\0\0\xff\xe1\xff\xff" * 99], ids=len
)
def test_a_jpeg_needs_no_end_marker(options, trailer):
    data = saved(PHOTO, "JPEG", **options)
    assert np.array_equal(mtmd.read_image(data[:-2] + trailer), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("trailer", [b"", bytes(9999)], ids=len)
def test_a_jpeg_cut_anywhere_is_refused(options, trailer):
    data = saved(PHOTO, "JPEG", **options)
    for length in range(3, len(data) - 12, 3):
        with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
            mtmd.read_image(data[:length] + trailer)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [*JPEGS, {"progressive": True, "restart_marker_rows": 1}])
def test_a_cut_jpeg_is_refused_though_it_was_given_an_end_marker(options, mode):
    data = saved(PHOTO.convert(mode), "JPEG", **options)
    scans = list(re.finditer(rb"(?s)\xff\xda.+?(?=\xff[\xc4\xda\xd9])", data))
    for length in (length for scan in scans for length in range(scan.start() + 3, scan.end() - 24, 7)):
        if length > len(data) - 90 and not options.get("progressive"):
            break  # only the last block is harmed
        with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
            mtmd.read_image(data[:length] + b"\xff\xd9")
    with pytest.raises(mtmd.MediaError, match="truncated"):
        mtmd.read_image(Image.open(io.BytesIO(data[: len(data) * 3 // 4] + b"\xff\xd9")))


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize(
    "ending", [b"\xff\xd9", b"\xff\xff\xff\xd9", b"\0\0\xff\xd9", b"\xff\xd9\xff\xd8\xff\xda"]
)
def test_a_whole_jpeg_may_end_in_grey(options, ending):
    (half := PHOTO.resize((101, 67))).paste((128, 128, 128), (0, 30, 101, 67))
    for picture in (half, *(Image.new("RGB", (side, side), (128,) * 3) for side in (1, 99, 512))):
        data = saved(picture, "JPEG", **options)
        assert np.array_equal(mtmd.read_image(data[:-2] + ending), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("options", JPEGS[:2])
def test_a_jpeg_that_its_decoder_shrinks_is_checked_too(tiny, options):
    retriever = mtmd.load_retriever(tiny("siglip")[0])
    data = saved(PHOTO.resize((1501, 999)), "JPEG", **options)
    assert len(retriever.encode_media([data])) == 1
    with pytest.raises(mtmd.MediaError, match="truncated"):
        retriever.encode_media([data[: len(data) // 10] + b"\xff\xd9"])


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "chunk",
    [
        png_chunk(b"tEXt", b"Title\0cat")[:-4] + bytes(4),
        png_chunk(b"pHYs", b"\0"),
        png_chunk(b"zTXt", b"Raw profile\0\0" + zlib.compress(bytes(2**22))),
        png_chunk(b"zTXt", b"Title\0\x07cat"),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 2**22)),
        png_chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2**22))),
        b"".join(png_chunk(b"zTXt", b"%d\0\0" % n + zlib.compress(bytes(10**6))) for n in range(70)),
    ],
    ids=len,
)
def test_faulty_png_metadata_is_passed_over_and_the_rest_kept(chunk, place):
    (exif := Image.Exif())[274] = 3
    data = saved(PHOTO, "PNG", exif=exif)
    assert np.array_equal(mtmd.read_image(data[:place] + chunk + data[place:]), PHOTO.rotate(180))


def test_damage_to_a_pngs_palette_is_refused():
    data = bytearray(saved(PHOTO.convert("P"), "PNG"))
    data[data.index(b"PLTE") + 9] ^= 1
    with pytest.raises(mtmd.MediaError, match="damaged"):
        mtmd.read_image(data)


@pytest.mark.parametrize("extra", [b"", b"\0", b"\0\0"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_any_base64(encode, extra):
    text = encode(saved(PHOTO, "PNG") + extra).decode()
    for payload in (text, text.rstrip("=")):
        assert np.array_equal(mtmd.read_image(f"data:image/png;base64,{payload}"), PHOTO)


def test_a_file_url(tmp_path, shell, tiny_gguf):
    path = shutil.copy(CAT, tmp_path / "a b%41#猫.png")
    for url in (path.as_uri(), path.as_uri().replace("//", "//localhost"), f"file://{path}"):
        assert np.array_equal(mtmd.read_image(url), mtmd.read_image(CAT))
    for output in ("x.npy", "folder"):
        assert shell("mtmd", "embed", path.as_uri(), "-m", tiny_gguf, "-o", tmp_path / output)[0] == 0
    with pytest.raises(mtmd.MediaError, match="names a host"):
        mtmd.read_image("file://photos/a.png")


@needs("pypdfium2")
def test_a_pdf_after_other_bytes_but_not_inside_a_picture():
    document = pdf_bytes("1 0 0 rg 0 0 99 99 re f")
    assert mtmd.read_image(b"x" * 1000 + document).getpixel((9, 9)) == (255, 0, 0)
    assert mtmd.read_image(saved(PHOTO, "JPEG", comment=document)).size == PHOTO.size


@needs("pypdfium2")
def test_text_is_drawn_or_its_font_is_named():
    chinese = (REPORTED / "chinese-not-embedded.pdf").read_bytes()
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_blank = mtmd.read_image(chinese).convert("L").getextrema() == (255, 255)
    assert ["STSong-Light" in str(warning.message) for warning in caught] == [True] * is_blank
    with warnings.catch_warnings(action="error"):
        mtmd.read_image(chinese.replace(b"36 Tf 20 40 Td", b"36 Tf 3 Tr    "))  # a scan's hidden text
        mtmd.read_image(pdf_bytes(r"BT /F1 20 Tf 9 9 Td (Stra\373e) Tj ET"))


@needs("pypdfium2")
def test_a_scan_whose_height_comes_last_is_drawn():
    data = (REPORTED / "meter-dnl.pdf").read_bytes()
    scan = data[data.index(b"\xff\xd8") : data.index(b"\xff\xd9") + 2]
    expected = Image.open(io.BytesIO(scan.replace(b"\x0b\x08\0\0", b"\x0b\x08" + (594).to_bytes(2))))
    for _ in range(2):
        gap = level_gap(mtmd.read_image(data).convert("L").reduce(4), expected.reduce(2))
        assert gap.mean() < 0.5 < level_gap(expected, np.full((594, 420), 255)).mean()
    with pytest.raises(mtmd.MediaError, match="DNL marker is unsupported"):
        mtmd.read_image(scan)


@needs("pypdfium2")
def test_a_picture_that_cannot_be_drawn_is_told():
    with pytest.raises(mtmd.MediaError, match=r"meter-jpx\.pdf: .*picture, which cannot be decoded"):
        mtmd.read_image(REPORTED / "meter-jpx.pdf")
    stamped = (REPORTED / "meter-jpx.pdf").read_bytes().replace(b"420 0 0 594 0 0 cm", b"0 0 99 99 re f    ")
    with pytest.warns(UserWarning, match="a picture on the page cannot be decoded"):
        mtmd.read_image(stamped)
    stencil = "9 0 0 9 0 0 cm BI /W 1 /H 1 /IM true /F /AHx ID ff> EI"
    with warnings.catch_warnings(action="error"):
        mtmd.read_image(pdf_bytes(stencil))
        for mode in ("1", "L", "P", "RGB", "RGBA", "CMYK"):
            for picture in (PHOTO, Image.new("RGB", (9, 9), "white")):
                mtmd.read_image(saved(picture.convert(mode), "PDF"))


@needs("pypdfium2")
def test_a_portfolios_files_follow_its_cover():
    import pypdfium2

    data = (REPORTED / "bundle.pdf").read_bytes()
    with pypdfium2.PdfDocument(data) as document:
        members = [mtmd.read_image(bytes(document.get_attachment(n).get_data())) for n in range(2)]
        document.new_attachment("sums.csv").set_data(b"1,2")
        document.save(mixed := io.BytesIO())
    assert members[0] != members[1]
    assert [mtmd.read_image(page) for page in mtmd.pages(data, select="2-")] == members
    assert len(mtmd.pages(data.replace(b"/Collection<<", b"/Attachment<<"))) == 1
    with pytest.raises(mtmd.MediaError, match=r"portfolio that holds 'sums\.csv'"):
        mtmd.pages(mixed)


@needs("pypdfium2")
def test_a_dynamic_form_is_not_taken_for_its_stand_in():
    with pytest.raises(mtmd.MediaError, match=r"claim\.pdf: a dynamic XFA form"):
        mtmd.pages(REPORTED / "claim.pdf")
    static = (REPORTED / "claim.pdf").read_bytes().replace(b"NeedsRendering true", b"NeedsRendering null")
    assert len(mtmd.pages(static)) == 1


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b'<?xml version="1.0"?>\n<!-- a cat -->\n<svg width="9"/>', "SVG"),
        (gzip.compress(b"<svg/>"), "SVGZ"),
        (b"8BPS\0\1", "PSD"),
        (b"\0\0\0\x18ftypcrx \0\0\0\1crx isom", "RAW"),
        (b"II*\0\x10\0\0\0CR\x02\0", "RAW"),
        (b"FUJIFILMCCD-RAW 0201", "RAW"),
        ((REPORTED / "photo.dng").read_bytes(), "RAW"),
        (saved(PHOTO, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit JPEG"),
        (saved(noise(512, 512), "JPEG").replace(b"\xff\xc0\0\x11", b"\xff\xc9\0\x11")[:700], "arithmetic"),
        (saved(PHOTO, "JPEG").replace(b"\xff\xc0\0\x11", b"\xff\xf7\0\x11"), "JPEG-LS"),
        (saved(PHOTO, "BMP").replace(b"\x18\0\0\0\0\0", b"\x18\0\5\0\0\0", 1), "BMP compression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named_and_not_called_damaged(data, name):
    with pytest.raises(mtmd.MediaError, match=name) as caught:
        mtmd.read_image(data)
    assert "unsupported" in str(caught.value)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("owner", "function", "error", "cause"),
    [
        (ImageFile.ImageFile, "load", MemoryError(), "not enough memory"),
        (ImageFile.ImageFile, "load", OSError("out of memory when reading image file"), "not enough memory"),
        (ImageFile.ImageFile, "load", OSError(5, "Input/output error"), "cannot read: Input/output"),
        (colour, "on_backdrop", TypeError("oops"), "a bug in mtmd .*TypeError: oops"),
    ],
)
def test_the_file_is_not_blamed_for_other_faults(monkeypatch, owner, function, error, cause):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, function, fail)
    with pytest.raises(mtmd.MediaError, match=cause) as caught:
        mtmd.read_image(CAT)
    assert "damaged" not in str(caught.value)


SOUND = [saved(PHOTO, kind) for kind in ("JPEG", "JPEG2000", "ICO", "TGA", "TIFF")]
SOUND += [(REPORTED / name).read_bytes() for name in PICTURES if not name.endswith(".pdf")]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(SOUND), st.dictionaries(st.integers(0, 300), st.integers(0, 255), max_size=4))
def test_random_damage_is_not_taken_for_a_bug(sound, damage):
    data = bytes(damage.get(offset, value) for offset, value in enumerate(sound))
    try:
        outcome = mtmd.read_image(data, max_pixels=10**6).mode
    except mtmd.MediaError as error:
        outcome = str(error)
    assert "a bug" not in outcome


@pytest.mark.parametrize("name", ["upload.bin", "a", "S", "Photo"])  # a prefix of a message is no name in it
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<svg />", "SVG is unsupported; convert it"),
        (b"<!--" + b" licence" * 500 + b"-->\n<svg />", "SVG is unsupported; convert it"),
        (b"8BPS\0\1", "Photoshop's PSD is unsupported; convert it"),
        (b"FUJIFILMCCD-RAW 0201", "a camera's RAW file is unsupported; export it"),
        (gzip.compress(b"<svg/>"), "a gzip file, such as SVGZ, is unsupported; unpack it"),
    ],
    ids=["svg", "svg_with_comment", "psd", "raw", "gzip"],
)
def test_unsupported_format_error_names_file_format_and_remedy(name, data, message):
    with pytest.raises(mtmd.MediaError, match=f"^{name}: {message}"):
        sniff(named(data, name), name)  # as the server calls it
    with pytest.raises(mtmd.MediaError, match=f"^{name}: {message}"):
        mtmd.read_image(named(data, name))


def test_error_names_file_whose_name_is_a_prefix_of_the_message():
    with pytest.raises(mtmd.MediaError, match=r"^a: a camera's RAW file"):
        mtmd.read_image(named((REPORTED / "photo.dng").read_bytes(), "a"))

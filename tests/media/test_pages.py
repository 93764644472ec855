import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, TiffImagePlugin

import mtmd
from tests.support import CAT, needs, relative_error
from tests.tools.media import pdf_bytes

pytestmark = needs("pypdfium2")
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
FILLS = [f"{r // 255} {g // 255} {b // 255} rg 0 0 100 100 re f" for r, g, b in COLOURS]


@pytest.fixture(params=["pdf", "tiff"])
def document(request, tmp_path):
    path = tmp_path / f"three.{request.param}"
    if request.param == "pdf":
        path.write_bytes(pdf_bytes(*FILLS))
    else:
        first, *rest = (Image.new("RGB", (200, 100), colour) for colour in COLOURS)
        first.save(path, save_all=True, append_images=rest)
    return path


def test_each_page_is_a_picture(document):
    for source in (document, document.read_bytes(), io.BytesIO(document.read_bytes())):
        pages = pickle.loads(pickle.dumps(mtmd.pages(source)))
        assert [mtmd.read_image(page).getpixel((5, 5)) for page in pages] == COLOURS
    assert mtmd.pages(document)[1].name == f"{document}#page=2"


@pytest.mark.parametrize(
    ("select", "numbers"), [(2, [2]), ([3, 1], [3, 1]), ("1,2-", [1, 2, 3]), ("2-3", [2, 3])]
)
def test_choosing_pages(document, select, numbers):
    assert [page.number for page in mtmd.pages(document, select=select)] == numbers


@pytest.mark.parametrize("select", [0, 4, "2-999999999", "3-1", "x", [1.5]])
def test_a_wrong_choice_is_refused(document, select):
    with pytest.raises(mtmd.MediaError, match=r"three\..*page"):
        mtmd.pages(document, select=select)


def test_encode_refuses_several_pages(encoder, document):
    for function in (encoder.encode, encoder.count_tokens, mtmd.read_image):
        with pytest.raises(mtmd.MediaError, match=r"3 pages; use mtmd\.pages"):
            function(document)


def test_any_picture_is_one_page():
    assert [mtmd.read_image(page).size for page in mtmd.pages(CAT)] == [(451, 300)]


def test_a_tiffs_thumbnail_is_no_page(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", True) as file:
        for side, reduced in ((8, 1), (64, 0)):
            Image.new("RGB", (side, side)).save(file, "TIFF", tiffinfo={254: reduced})
            file.newFrame()
    assert mtmd.read_image(tmp_path / "a.tif").size == (64, 64)


@pytest.mark.parametrize(("most", "size"), [(50, (320, 160)), (3200, (2560, 1280))])
def test_a_pdf_is_drawn_sharp_at_the_size_of_the_budget(encoder, most, size):
    document = pdf_bytes("0 0 100 100 re f")
    patches = encoder.preprocess(document, max_tokens=most)
    assert patches.layout.source_size == patches.layout.main.size == size
    assert encoder.count_tokens(document, max_tokens=most) == most
    assert len(patches.pixels.unique()) == 6  # black and white in three colours, and no blur


def test_a_turned_page_is_upright():
    page = mtmd.read_image(pdf_bytes(FILLS[0], page_extra="/Rotate 90"))
    assert (page.size, page.getpixel((5, 5)), page.getpixel((5, 395))) == ((200, 400), COLOURS[0], (255,) * 3)


def test_a_cut_off_pdf_is_refused():
    with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
        mtmd.pages(pdf_bytes(*FILLS)[:120])


def test_threads_may_draw_at_once(encoder, document):
    pages = mtmd.pages(document) * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda page: encoder.preprocess(page, max_tokens=50).pixels, pages))
    assert all(torch.equal(result, results[index % 3]) for index, result in enumerate(results))


def test_embed_takes_a_chosen_page(shell, encoder, tiny_gguf, document, tmp_path):
    flags = "-m", tiny_gguf, "-o", tmp_path / "x.npy", "--image-max-tokens", 18, "--precision", "float32"
    assert "3 pages" in shell("mtmd", "embed", document, *flags)[2]
    for number, choice in ((2, [document, "--pages", 2]), (3, [f"{document}#page=3"])):
        assert shell("mtmd", "embed", *choice, *flags)[0] == 0
        expected = encoder.encode(mtmd.pages(document)[number - 1], max_tokens=18)
        assert relative_error(np.load(tmp_path / "x.npy"), expected) < 1e-5


@needs("llama_cpp")
def test_the_command_shows_every_page(shell, mimo_chat, tiny_gguf, text_gguf, document):
    flags = "-m", text_gguf, "--mmproj", tiny_gguf, "--precision", "float32", "--image-max-tokens", 18
    reply = mimo_chat.generate("What?", mtmd.pages(document), image_max_tokens=18, max_new_tokens=6)
    code, out, err = shell("mtmd-cli", document, "What?", *flags, "--temp", 0, "-n", 6)
    assert (code, out) == (0, f"{reply.text}\n")
    assert f"{3 * 20 + 23} prompt tokens" in err

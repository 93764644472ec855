"""Many pictures, long documents and long clips: what is opened, when, and how often."""

import gc
import io
import re
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import mtmd
from mtmd.media import reader
from tests.support import INPUTS, WIDE, needs, noise
from tests.tools.media import flickering_gif, pdf_bytes


@pytest.fixture
def decoded(monkeypatch):
    """For each picture or page that is decoded, how many earlier ones are still in memory."""
    alive, counts = weakref.WeakValueDictionary(), []

    def watched(decode):
        def counting(*arguments):
            gc.collect(0)
            counts.append(len(alive))
            alive[len(counts)] = image = decode(*arguments)
            return image

        return counting

    monkeypatch.setattr(reader.Raster, "decode", watched(reader.Raster.decode))
    monkeypatch.setattr(reader.Drawing, "draw", watched(reader.Drawing.draw))
    return counts


@needs("pypdfium2")
def test_a_chat_holds_one_picture_at_full_size_and_decodes_no_cached_one(tiny, tmp_path, decoded):
    chat, paths = mtmd.load_chat(tiny("qwen3vl")[0]), [tmp_path / f"{number}.png" for number in range(8)]
    for seed, path in enumerate(paths):
        noise(300, 200, seed).save(path)
    media = [*paths, INPUTS / "exif-6.jpg", *mtmd.pages(pdf_bytes("", "0 0 50 50 re f"))]
    first = chat.generate("Hi", media, image_max_tokens=16, max_new_tokens=4)
    assert decoded == [0] * 11
    again = chat.generate("Hi", [paths[0].read_bytes(), *media[1:]], image_max_tokens=16, max_new_tokens=4)
    renamed = tuple(each.replace(str(paths[0]), "the given bytes") for each in first.warnings)
    assert again == replace(first, warnings=renamed)
    assert len(decoded) == 11
    noise(300, 200, 99).save(paths[3])
    chat.generate("Hi", media, image_max_tokens=16, max_new_tokens=1)
    assert len(decoded) == 12


@needs("pypdfium2")
@pytest.mark.parametrize(("name", "context"), [("qwen3vl", 2000), ("kimik25", 2000), ("qwen25vl", 900)])
def test_too_many_pages_are_refused_from_headers_with_a_budget_that_fits(
    shell, tiny, tmp_path, decoded, monkeypatch, name, context
):
    (path := tmp_path / "long.pdf").write_bytes(pdf_bytes(*[""] * 30))
    chat = mtmd.load_chat(tiny(name)[0], context=context)
    with pytest.raises(mtmd.PromptError, match="the context holds") as refusal:
        chat.generate("Hi", mtmd.pages(path))
    monkeypatch.setattr(mtmd, "load_chat", None)
    code, _, err = shell("mtmd-cli", path, "Hi", "-m", tiny(name)[0], "-c", context)
    assert (code, decoded) == (1, [])
    for option, message in (("image_max_tokens=", str(refusal.value)), ("--image-max-tokens ", err)):
        budget = int(re.search(rf"{option}(\d+) would fit", message)[1])
        assert (
            chat.generate("Hi", mtmd.pages(path), image_max_tokens=budget, max_new_tokens=1).prompt_tokens
            > 400
        )


def test_where_no_budget_fits_the_error_says_so(tiny):
    with pytest.raises(mtmd.PromptError, match="no budget fits 20 items"):
        mtmd.load_chat(tiny("qwen3vl")[0], context=70).generate("Hi", [WIDE] * 20)


@needs("pypdfium2")
def test_a_pdf_is_not_opened_for_each_page_and_is_again_once_it_changes(tmp_path, monkeypatch):
    import pypdfium2

    opened, kind = [], pypdfium2.PdfDocument
    monkeypatch.setattr(pypdfium2, "PdfDocument", lambda source: opened.append(source) or kind(source))
    (path := tmp_path / "a.pdf").write_bytes(pdf_bytes(*["0 0 100 100 re f"] * 100))
    corners = {mtmd.read_image(mtmd.pages(path, select=n)[0]).getpixel((5, 5)) for n in range(1, 101)}
    assert (corners, len(opened)) == ({(0, 0, 0)}, 2)
    path.write_bytes(pdf_bytes(""))
    assert mtmd.read_image(path).getpixel((5, 5)) == (255, 255, 255)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_a_tiffs_last_page_takes_no_more_reads_than_its_first(tmp_path, monkeypatch, options):
    first, *rest = (Image.new("L", (8, 8), level) for level in range(200))
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest, **options)
    pages, reads = mtmd.pages(path), []

    class Counting(io.BufferedReader):
        def read(self, *size):
            reads[-1] += 1
            return super().read(*size)

    monkeypatch.setattr("mtmd.media.source._open_path", lambda name: Counting(io.FileIO(name)))
    for level in (0, 199):
        reads.append(0)
        assert mtmd.read_image(pages[level]).getpixel((0, 0)) == (level,) * 3
    assert 0 < reads[1] <= reads[0] + 5


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_storing_makes_no_whole_copy(encoder, tmp_path, dtype):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.untyped_storage().data_ptr() != embedding.values.data_ptr():
                self.size = max(self.size, result.nbytes)
            return result

    embedding = encoder.encode(mtmd.Video([np.zeros((320, 320, 3), np.uint8)] * 400))
    with Largest() as largest:
        embedding.save(tmp_path / "a.safetensors", dtype=dtype)
    assert largest.size < embedding.values.nbytes / 20
    assert safetensors.torch.load_file(tmp_path / "a.safetensors")["values"].equal(
        embedding.values.to(getattr(torch, dtype))
    )


def test_an_animation_of_too_many_pixels_is_refused_before_decoding(encoder, monkeypatch):
    assert encoder.count_tokens(mtmd.Video(flickering_gif(50, 64))) > 0
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    with pytest.raises(mtmd.MediaError, match="5,000 frames of 7000 x 7000 are over"):
        encoder.encode(mtmd.Video(flickering_gif(5000, 7000)))


@needs("pypdfium2")
def test_a_fork_while_another_thread_draws_a_page_does_not_hang(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf_bytes(*["0 0 100 100 re f"] * 20))
    program = f"""
import multiprocessing, threading, mtmd
pages, done = mtmd.pages({str(path)!r}), threading.Event()
def read(count):
    assert all(mtmd.read_image(page).getpixel((5, 5)) == (0, 0, 0) for page in pages[:count])
def busy():
    while not done.is_set():
        read(20)
read(1)
thread = threading.Thread(target=busy)
thread.start()
try:
    for _ in range(12):
        child = multiprocessing.get_context("fork").Process(target=read, args=(3,))
        child.start()
        child.join(20)
        child.kill()
        assert child.exitcode == 0 and thread.is_alive()
finally:
    done.set()
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

import io
import itertools
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import mtmd
from mtmd import progress
from mtmd.encoding.runner import FusedBlock
from tests.support import CAT, GOLDEN, TALL, WIDE, mean_cosine, needs, needs_native, noise, relative_error
from tests.tools.media import pdf_bytes, saved, write_video

MIXED_SIZE_IMAGES = [
    noise(*size, seed) for seed, size in enumerate([(96, 96), (640, 480), (96, 96), (40, 900), (900, 700)])
]


def test_embedding_is_an_array_with_a_grid(encoder):
    embedding = encoder.encode(CAT)
    assert embedding.values.dtype == torch.float32
    assert encoder.width == 576
    assert np.asarray(embedding).shape == (126, 576)
    assert embedding.grid._asdict() == {"frames": 1, "rows": 18, "cols": 28}
    assert embedding.source_size == (451, 300)
    assert embedding.resized_size == (448, 288)
    assert embedding.model == "tiny.gguf"


def test_values_are_usable_in_autograd(encoder):
    weight = torch.ones(576, requires_grad=True)
    values = encoder.encode(CAT).values
    (values @ weight).sum().backward()
    torch.testing.assert_close(weight.grad, values.sum(0))


def test_encode_many_matches_encode(encoder):
    for image, embedding in zip(MIXED_SIZE_IMAGES, encoder.encode_many(MIXED_SIZE_IMAGES), strict=True):
        assert relative_error(embedding, encoder.encode(image)) < 1e-5


def test_encode_many_matches_encode_in_default_precision(tiny_gguf):
    encoder = mtmd.load(tiny_gguf)
    for image, embedding in zip(MIXED_SIZE_IMAGES, encoder.encode_many(MIXED_SIZE_IMAGES), strict=True):
        assert mean_cosine(embedding, encoder.encode(image)) > 0.9999


def test_encode_many_is_lazy(encoder):
    counter = itertools.count()
    results = encoder.encode_many(CAT for _ in counter)
    assert len(next(results)) == 126
    assert next(counter) < 12


def test_invalid_item_raises_or_yields_its_error_in_order(encoder):
    medias = [WIDE, "absent.png", CAT.read_bytes()[:9000], TALL]
    results = list(encoder.encode_many(medias, on_error="yield"))
    assert [type(r) for r in results] == [mtmd.Embedding, mtmd.MediaError, mtmd.MediaError, mtmd.Embedding]
    assert relative_error(results[3], encoder.encode(TALL)) < 1e-5
    strict = encoder.encode_many(medias)
    assert len(next(strict)) == 70
    with pytest.raises(mtmd.MediaError, match=r"absent\.png"):
        next(strict)


def test_generator_may_reuse_buffers_close_files_and_be_thread_bound(encoder):
    def iter_media():
        buffer = np.zeros((96, 96, 3), np.uint8)
        for (pixel_value,) in sqlite3.connect(":memory:").execute("values (0), (200)"):
            buffer[:] = pixel_value
            yield buffer
        with WIDE.open("rb") as file:
            yield file

    expected = [np.full((96, 96, 3), 0, np.uint8), np.full((96, 96, 3), 200, np.uint8), WIDE]
    for media, embedding in zip(expected, encoder.encode_many(iter_media()), strict=True):
        assert relative_error(embedding, encoder.encode(media)) < 1e-5


def iter_overwritten_media(source_type, directory):
    """Yield three different items from one file or array."""
    path, frames = directory / "scratch", np.zeros((2, 64, 64, 3), np.uint8)
    video = mtmd.Video(frames)
    for seed in range(3):
        frames[:] = image = noise(64, 64, seed)
        if source_type == "page":
            path.write_bytes(pdf_bytes(f"{seed} 0 {30 * seed + 10} 50 re f", box="0 0 70 70"))
            yield from mtmd.pages(path)
        elif source_type == "movie":
            yield mtmd.Video(write_video(directory / "scratch.mp4", [image] * 2))
        else:
            path.write_bytes(saved(image, "BMP") + bytes(2**24 * (source_type == "large file")))
            yield {"array": video, "frames": mtmd.Video([path]), "url": path.as_uri()}.get(source_type, path)


SOURCE_TYPES = ["file", "url", "large file", "array", "frames"]
SOURCE_TYPES += [pytest.param("page", marks=needs("pypdfium2")), pytest.param("movie", marks=needs("av"))]


@pytest.mark.parametrize("source_type", SOURCE_TYPES)
def test_items_are_snapshotted_when_yielded(encoder, tiny, tmp_path, source_type):
    separate = [
        encoder.encode(media, max_tokens=16) for media in iter_overwritten_media(source_type, tmp_path)
    ]
    assert relative_error(separate[0], separate[2]) > 0.01
    batched = encoder.encode_many(iter_overwritten_media(source_type, tmp_path), max_tokens=16)
    assert max(relative_error(*pair) for pair in zip(batched, separate, strict=True)) < 1e-5

    retriever = mtmd.load_retriever(tiny("qwen3vl_embedding")[0], precision="float32")
    vectors = [
        retriever.encode_media([media], max_tokens=16)
        for media in iter_overwritten_media(source_type, tmp_path)
    ]
    actual = retriever.encode_media(iter_overwritten_media(source_type, tmp_path), max_tokens=16)
    assert relative_error(actual, torch.cat(vectors)) < 1e-5

    chat = mtmd.load_chat(tiny("qwen3vl")[0], precision="float32")
    options = {"image_max_tokens": 16, "max_new_tokens": 6}
    replies = [
        chat.generate("Hi", media, **options).text for media in iter_overwritten_media(source_type, tmp_path)
    ]
    assert len(set(replies)) > 1
    assert [
        reply.text
        for reply in chat.generate_many("Hi", iter_overwritten_media(source_type, tmp_path), **options)
    ] == replies


def test_video_frames_and_patches_are_snapshotted_when_yielded(encoder, tmp_path):
    images = [noise(64, 64, seed) for seed in range(3)]
    video = mtmd.Video(iter_overwritten_media("file", tmp_path))
    assert torch.equal(encoder.encode(video).values, encoder.encode(mtmd.Video(images)).values)

    def iter_refilled_patches(patches):
        for image in images:
            patches.pixels.copy_(encoder.preprocess(image).pixels)
            yield patches

    for image, actual in zip(
        images, encoder.encode_many(iter_refilled_patches(encoder.preprocess(images[0]))), strict=True
    ):
        assert relative_error(actual, encoder.encode(image)) < 1e-5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP"])
def test_threads_share_an_open_file_or_image(tmp_path, image_format):
    (exif := Image.Exif())[274] = 6
    (path := tmp_path / "a").write_bytes(data := saved(noise(500, 400), image_format, exif=exif))
    expected = mtmd.read_image(path)
    with ThreadPoolExecutor(4) as pool, path.open("rb") as file:
        for _ in range(4):
            stream = io.BytesIO(data)
            with Image.open(path) as image, Image.open(stream) as streamed:
                stream_offset, file_offset = stream.tell(), file.seek(5)
                for shared in (stream, file, image, streamed):
                    assert all(actual == expected for actual in pool.map(mtmd.read_image, [shared] * 4))
                    if shared is not streamed:
                        assert stream.tell() == stream_offset
                        assert file.tell() == file_offset
                assert np.array_equal(image, Image.open(path))


def test_generator_error_preserves_earlier_results(encoder):
    def iter_media():
        yield from [WIDE] * 11
        raise LookupError

    results = []
    with pytest.raises(LookupError):
        results.extend(encoder.encode_many(iter_media()))
    assert len(results) == 11


def test_encoder_is_thread_safe(tiny_gguf):
    encoder = mtmd.load(tiny_gguf)
    expected = [encoder.encode(image).values for image in MIXED_SIZE_IMAGES]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(encoder.encode, MIXED_SIZE_IMAGES * 3))
    assert all(
        torch.equal(actual.values, values) for actual, values in zip(results, expected * 3, strict=True)
    )


@pytest.mark.parametrize("kernels", [pytest.param("native", marks=needs_native), "torch"])
def test_forked_child_encodes_with_its_own_threads(tiny_gguf, kernels):
    program = f"""
import multiprocessing, torch, mtmd
encoder = mtmd.load({str(tiny_gguf)!r}, device="cpu", kernels={kernels!r}, threads=2)
before = encoder.encode({str(CAT)!r}).values
def encode_again():
    assert torch.equal(next(encoder.encode_many([{str(CAT)!r}])).values, before)
    assert torch.get_num_threads() == 2
child = multiprocessing.get_context("fork").Process(target=encode_again)
child.start()
child.join(60)
child.kill()
assert child.exitcode == 0
encode_again()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_slow_encode_shows_progress_and_a_hint(tiny_gguf, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    mtmd.load(tiny_gguf).encode(CAT)
    assert capsys.readouterr().err == ""
    mtmd.load(tiny_gguf, progress=True).encode(CAT)
    stderr = capsys.readouterr().err
    for text in ("loading", "encoding", "see max_tokens"):
        assert text in stderr


def test_encoder_is_usable_after_an_interrupt(encoder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = encoder.encode(CAT).values
    with monkeypatch.context() as patch:
        patch.setattr(FusedBlock, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            encoder.encode(CAT)
    assert torch.equal(encoder.encode(CAT).values, before)


def test_save_and_load(encoder, tmp_path):
    embedding = encoder.encode(CAT)
    embedding.save(tmp_path / "cat.safetensors")
    loaded = mtmd.Embedding.load(tmp_path / "cat.safetensors")
    assert torch.equal(loaded.values, embedding.values)
    assert loaded.layout == embedding.layout
    assert loaded.model == embedding.model
    assert [path.name for path in tmp_path.iterdir()] == ["cat.safetensors"]


def test_version_1_file_loads(encoder):
    stored = mtmd.Embedding.load(GOLDEN / "embedding-v1.safetensors")
    assert stored.grid == (1, 2, 4)
    assert relative_error(stored, encoder.encode(CAT, max_tokens=3)) < 1e-5


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not an embedding"),
        ({"format": "mtmd-embedding", "version": "4"}, "newer mtmd"),
        ({"format": "mtmd-embedding", "version": "1", "embedding": "{}"}, "damaged"),
    ],
)
def test_load_rejects_other_files(tmp_path, metadata, message):
    safetensors.torch.save_file({"values": torch.ones(2, 2)}, tmp_path / "a", metadata)
    with pytest.raises(mtmd.MediaError, match=message):
        mtmd.Embedding.load(tmp_path / "a")


def test_failed_save_keeps_the_old_file(encoder, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old").write_bytes(old := encoder.encode(TALL).to_bytes())
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(mtmd.Error, match="No space"):
        encoder.encode(CAT).save(tmp_path / "old")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_imports_are_lazy_and_torch_settings_are_unchanged(tiny_gguf):
    program = f"""
import sys, mtmd, mtmd.cli.ask, mtmd.cli.main
assert not {{"torch", "numpy", "PIL"}} & set(sys.modules)
import torch
torch.set_num_threads(1)
mtmd.load({str(tiny_gguf)!r}).encode({str(CAT)!r})
assert "transformers" not in sys.modules
assert torch.get_num_threads() == 1
assert torch.is_grad_enabled()
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.returncode == 0


@pytest.mark.parametrize("name", mtmd.__all__)
def test_every_public_name_resolves(name):
    assert getattr(mtmd, name).__name__ == name

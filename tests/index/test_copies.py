"""`--duplicates` lists copies, and nothing that only looks alike."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

import mtmd
from tests.index.conftest import as_an_earlier_release_wrote_it, found, hits
from tests.support import CAT, ROCKET, needs, noise
from tests.tools.media import camera_photo, pdf_bytes, write_sound, write_video
from tests.tools.tiny_listeners import babble


def copies():
    return [[Path(name).name for name in group] for group in mtmd.open_embeddings("index").duplicates()]


def invoice(number):
    page = Image.new("RGB", (850, 1100), "white")
    text = f"Harbour Supplies\n\nInvoice {number}\n\n" + "Rope, 20 m     14.00\n" * 12
    ImageDraw.Draw(page).text((80, 90), text, "black", ImageFont.load_default(17))
    return page


@pytest.mark.parametrize("is_old", [False, True])
def test_resized_recompressed_turned_and_mirrored(shell, embed, is_old):
    rocket = Image.open(ROCKET)
    rocket.resize((320, 213)).save("photos/0-half.png")
    rocket.save("photos/1-poor.jpg", quality=35)
    rocket.resize((160, 107), Image.Resampling.BILINEAR).rotate(90, expand=True).save("photos/2-left.jpg")
    ImageOps.mirror(rocket).resize((500, 334)).save("photos/3-mirrored.webp")
    embed()
    if is_old:
        as_an_earlier_release_wrote_it("index")
    assert copies() == [["rocket.jpg", "1-poor.jpg", "3-mirrored.webp", "0-half.png", "2-left.jpg"]]
    assert [Path(name).name for name, _ in hits(shell, "index", "--duplicates")] == copies()[0]


def test_a_burst_an_edit_and_a_grey_version_are_no_copies(shell, embed):
    cat = Image.open(CAT).convert("RGB")
    for shift in range(3):
        cat.crop((shift, 0, 440 + shift, 300)).save(f"photos/burst-{shift}.jpg", quality=95)
    ImageEnhance.Brightness(cat).enhance(1.05).save("photos/brighter.png")
    ImageEnhance.Color(cat).enhance(1.25).save("photos/richer.png")
    cat.resize((451, 451)).save("photos/stretched.png")
    cat.convert("L").save("photos/grey.png")
    ImageDraw.Draw(cat).ellipse((300, 40, 306, 46), "white")
    cat.save("photos/edited.png")
    embed()
    assert copies() == []
    assert "there are no duplicates" in shell("mtmd", "search", "index", "--duplicates")[2]
    assert (
        found(shell, "index", "--similar") == found(shell, "index", "--duplicates", "--threshold", 0.9) != []
    )


def test_each_copy_finds_its_own_among_pages_that_differ_in_a_digit(embed):
    for number in range(1000, 1012):
        invoice(number).save(f"photos/{number}.png")
    invoice(1003).resize((640, 828)).save("photos/a.jpg", quality=70)
    invoice(1008).rotate(180).save("photos/b.jpg", quality=50)
    invoice(1013).save("photos/c.jpg", quality=70)
    embed()
    assert sorted(map(sorted, copies())) == [["1003.png", "a.jpg"], ["1008.png", "b.jpg"]]


def test_a_thumbnail_does_not_join_two_originals(embed):
    for number in (1003, 1008):
        invoice(number).save(f"photos/{number}.png")
    invoice(1008).resize((85, 110)).save("photos/small.png")
    embed()
    assert copies() in ([["1003.png", "small.png"]], [["1008.png", "small.png"]])


@needs("pypdfium2")
def test_pages_are_copies_only_with_the_same_words(shell, embed):
    texts = [f"BT /F1 2 Tf 20 50 Td (Total {total}) Tj ET 9 9 30 30 re f" for total in ("1.000", "1,000")]
    Path("photos/a.pdf").write_bytes(pdf_bytes(*texts, "", ""))
    Path("photos/b.pdf").write_bytes(pdf_bytes(texts[1], ""))
    embed()
    assert copies() == [["a.pdf#page=2", "b.pdf#page=1"]]
    assert hits(shell, "index", "--duplicates", "--paths")[0][0] == f"{Path.cwd()}/photos/a.pdf#page=2"


def test_white_icons_are_not_duplicates(embed):
    for corners in (3, 4, 5):
        icon = Image.new("RGBA", (64, 64))
        ImageDraw.Draw(icon).regular_polygon((32, 32, 25), corners, fill="white")
        icon.save(f"photos/{corners}.png")
    embed()
    assert copies() == []


@needs("av")
def test_a_video_is_only_a_videos_copy(embed):
    frames = [Image.open(CAT).convert("RGB").crop((shift, 0, 320 + shift, 240)) for shift in range(20)]
    write_video("photos/live.mov", frames)
    frames[10].save("photos/live.png")
    write_video("photos/small.mp4", [frame.resize((240, 180)) for frame in frames])
    write_video("photos/other-end.mp4", frames[:17] + frames[:3])
    for name, last in (("a", 1), ("b", 2)):
        noise(64, 64).save(f"photos/{name}.gif", save_all=True, append_images=[noise(64, 64, last)])
    embed()
    assert copies() == [["live.mov", "small.mp4"]]


@needs("av")
def test_videos_that_differ_in_a_short_scene_or_in_their_sound_are_no_copies(embed):
    cat, rocket = (Image.open(path).convert("RGB").resize((96, 64)) for path in (CAT, ROCKET))
    write_video("photos/plain.mp4", [rocket] * 400, fps=2)
    write_video("photos/scene.mp4", [rocket] * 120 + [cat] * 6 + [rocket] * 274, fps=2)
    for name, sound, codec in (
        ("a.mkv", babble(3), "flac"),
        ("b.mp4", babble(3), "aac"),
        ("c.mkv", babble(3)[::-1], "flac"),
    ):
        write_sound(f"photos/{name}", sound, codec=codec, frames=[cat] * 6)
    write_video("photos/mute.mp4", [cat] * 6, fps=2)
    embed()
    assert list(map(sorted, copies())) == [["a.mkv", "b.mp4"]]


def test_only_files_that_are_there_now_count(embed):
    for name in ("gone", "changed", "true"):
        shutil.copy(CAT, f"photos/{name}.png")
    os.link("photos/cat.png", "photos/linked.png")
    embed()
    Path("photos/gone.png").unlink()
    noise(451, 300).save("photos/changed.png")
    with pytest.warns(UserWarning, match=r"1 could not be compared .*gone.png: no such file.*prune"):
        assert copies() == [["cat.png", "true.png"]]


def test_equal_pictures_under_a_mean_pool(embed, tiny_gguf):
    Path("equal").mkdir()
    for number in range(7):
        noise(64, 64).save(f"equal/{number}.png")
    embed("--pool", "mean", inputs="equal", model=tiny_gguf)
    stored = mtmd.open_embeddings("index")
    assert stored.duplicates() == stored.duplicates(0.9) == [list(stored)]


@needs("pypdfium2")
@pytest.mark.parametrize("size", [(320, 213), (576, 384), (640, 427)])
def test_photo_ranks_above_pdf_that_embeds_it(embed, size):
    Image.open(ROCKET).resize(size).save("photos/page.pdf", quality=98)
    embed()
    assert copies() == [["rocket.jpg", "page.pdf#page=1"]]


@needs("pypdfium2")
def test_pdf_ranks_above_lower_resolution_images(embed):
    Image.open(ROCKET).save("photos/scan.pdf", quality=95, resolution=600)
    Image.open(ROCKET).resize((320, 213)).save("photos/rocket.jpg", quality=90)
    Path("photos/vector.pdf").write_bytes(pdf_bytes("64 64 128 64 re f", box="0 0 256 256"))
    mtmd.read_image("photos/vector.pdf").save("photos/render.png")
    embed()
    assert sorted(copies()) == [["scan.pdf#page=1", "rocket.jpg"], ["vector.pdf#page=1", "render.png"]]


def make_mask(seed):
    """Return a segmentation mask with labels from 0 to 5."""
    rng, labels = np.random.default_rng(seed), np.zeros((240, 320), np.uint8)
    for label in range(1, 6):
        top, left = rng.integers(20, 200, 2)
        labels[top : top + 30, left : left + 30] = label
    return labels


@pytest.mark.parametrize("encoding", ["gray", "ignore_label", "palette", "uint16", "jpeg", "resized"])
def test_unrelated_masks_are_not_duplicates(embed, encoding):
    suffix = "jpg" if encoding == "jpeg" else "png"
    for seed in range(8):
        labels = make_mask(seed)
        if encoding in ("ignore_label", "resized"):
            labels[:20] = 255
        mask = Image.fromarray(labels.astype(np.uint16) * 257 if encoding == "uint16" else labels)
        if encoding == "palette":
            mask.putpalette([100 + level for level in range(6) for _ in "RGB"])
        if encoding == "resized":
            mask = mask.resize((320 - 16 * seed, 240 - 12 * seed), Image.Resampling.NEAREST)
        mask.save(f"photos/{seed}.{suffix}", quality=95)
    shutil.copy(f"photos/0.{suffix}", f"photos/0-copy.{suffix}")
    embed()
    assert copies() == [[f"0.{suffix}", f"0-copy.{suffix}"]]


@pytest.mark.parametrize("encoding", ["gray", "uint16", "palette", "alpha"])
def test_lossless_images_of_equal_size_need_equal_samples(embed, encoding):
    def make_image(value):
        samples = np.array(Image.open(CAT).convert("L"))
        samples[9, 9] = value
        if encoding == "uint16":
            samples = samples.astype(np.uint16) * 257
            samples[9, 9] = value
        image = Image.fromarray(samples)
        if encoding == "palette":  # indexes 0 and 1 have one colour
            image.putpalette([index // 2 * 2 for index in range(256) for _ in "RGB"])
        if encoding == "alpha":  # the pixel has the backdrop's colour
            image = image.convert("LA")
            image.putpixel((9, 9), (128, value))
        return image

    make_image(0).save("photos/a.png", compress_level=0)
    make_image(0).rotate(180).save("photos/rotated.png")
    make_image(1).save("photos/edited.png")
    embed()
    assert copies() == [["a.png", "rotated.png"]]


def test_lossless_and_high_depth_files_rank_first(embed):
    invoice(1).save("photos/invoice.png")
    invoice(1).save("photos/invoice.jpg", quality=100)
    gray = Image.open(CAT).convert("L")
    Image.fromarray(np.asarray(gray, np.uint16) * 257).save("photos/master.png")
    gray.convert("RGB").save("photos/export.bmp")
    embed()
    assert sorted(copies()) == [["invoice.png", "invoice.jpg"], ["master.png", "export.bmp"]]


@pytest.mark.parametrize(("suffix", "other_width"), [("png", 1280), ("jpg", 1280), ("png", 1120)])
def test_tall_screenshots_that_differ_in_a_digit_are_not_duplicates(embed, suffix, other_width):
    def make_screenshot(total):
        image = Image.new("RGB", (1280, 16000), "white")
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
        for top in range(0, 16000, 400):
            draw.rectangle((40, top, 1240, top + 60), "navy")
        draw.text((600, 8990), total, "black", font)
        return image

    make_screenshot("120.00").save(f"photos/a.{suffix}", quality=95)
    make_screenshot("120.00").resize((960, 12000)).save("photos/copy.jpg", quality=85)
    other = make_screenshot("128.00").resize((other_width, other_width * 25 // 2))
    other.save(f"photos/b.{suffix}", quality=95)
    embed()
    assert copies() == [[f"a.{suffix}", "copy.jpg"]]


def test_recompressed_camera_photo_is_a_duplicate(embed):
    Path("photos/camera.jpg").write_bytes(camera_photo(Image.open(CAT).convert("RGB")))
    Image.open("photos/camera.jpg").save("photos/recompressed.jpg", quality=50)
    Image.open("photos/camera.jpg").resize((3000, 2250)).save("photos/resized.jpg", quality=75)
    embed()
    assert copies() == [["camera.jpg", "recompressed.jpg", "resized.jpg"]]


def test_source_ranks_above_its_upscaled_and_converted_copies(embed):
    rocket = Image.open(ROCKET)
    rocket.resize((1280, 854), Image.Resampling.LANCZOS).save("photos/double.png")
    rocket.resize((960, 640)).save("photos/larger.jpg", quality=95)
    rocket.save("photos/converted.png")
    embed()
    [[first, *duplicates]] = copies()
    assert first == "rocket.jpg"
    assert sorted(duplicates) == ["converted.png", "double.png", "larger.jpg"]


def test_blurry_original_ranks_above_its_downscaled_copy(embed):
    blurry = Image.open(CAT).convert("RGB").filter(ImageFilter.GaussianBlur(6))
    blurry.save("photos/blurry.png")
    blurry.resize((300, 200)).save("photos/small.jpg", quality=70)
    embed()
    assert copies() == [["blurry.png", "small.jpg"]]


@needs("av")
def test_videos_that_differ_in_one_frame_are_not_duplicates(embed):
    frame = Image.open(CAT).convert("RGB").resize((192, 128))
    edited = frame.copy()
    ImageDraw.Draw(edited).rectangle((20, 20, 32, 32), "white")
    write_video("photos/plain.mp4", [frame] * 100)
    write_video("photos/small.mp4", [frame.resize((144, 96))] * 100)
    write_video("photos/edited.mp4", [frame] * 49 + [edited] + [frame] * 50)
    embed()
    assert copies() == [["plain.mp4", "small.mp4"]]

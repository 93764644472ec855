"""A folder whose copies are known: photos, bursts, pages, invoices, screenshots and icons."""

import random
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

import mtmd
from tests.tools.documents import scanned
from tests.tools.media import pdf_bytes

Filter, Turn = Image.Resampling, Image.Transpose
WORDS = ["harbour", "ship", "tonne", "cargo", "week", "report", "north", "tide", "crane", "berth", "pilot"]


def resized(scale, kind):
    return lambda picture: picture.resize([round(side * scale) for side in picture.size], kind)


def turned(turn):
    return lambda picture: picture.transpose(turn)


COPIES = {
    "same.png": (lambda picture: picture, {}),
    "half.png": (resized(0.5, Filter.LANCZOS), {}),
    "third.jpg": (resized(0.33, Filter.BILINEAR), {"quality": 80}),
    "smaller.jpg": (resized(0.8, Filter.BICUBIC), {"quality": 70}),
    "larger.jpg": (resized(1.25, Filter.BICUBIC), {"quality": 90}),
    "q35.jpg": (lambda picture: picture, {"quality": 35}),
    "lossy.webp": (resized(0.6, Filter.BOX), {"quality": 70, "method": 0}),
    "left.jpg": (turned(Turn.ROTATE_90), {"quality": 85}),
    "upside-down.png": (turned(Turn.ROTATE_180), {}),
    "mirrored.jpg": (turned(Turn.FLIP_LEFT_RIGHT), {"quality": 85}),
    "half-right.jpg": (lambda p: resized(0.5, Filter.BICUBIC)(p).transpose(Turn.ROTATE_270), {"quality": 75}),
}


def burst(photo, chance):
    """One scene, with new grain each time: the hand moves, the exposure changes, or something crosses."""
    width, height = photo.size
    noise = np.random.default_rng(chance.randrange(2**32))

    def frame(shift=0, angle=0.0, exposure=1.0, bird=False):
        view = photo.rotate(angle, Filter.BICUBIC).crop((16 + shift, 16, width - 16 + shift, height - 16))
        if bird:
            left, top, side = chance.randrange(width // 2), chance.randrange(height // 2), width // 50
            patch = view.crop(box := (left, top, left + side, top + side))
            view.paste(patch.point(lambda level: (level + 110) % 256), box)
        levels = np.asarray(ImageEnhance.Brightness(view).enhance(exposure), np.int16)
        return Image.fromarray((levels + noise.integers(-3, 4, levels.shape)).clip(0, 255).astype(np.uint8))

    return [frame(), frame(2), frame(7), frame(angle=0.3), frame(exposure=1.08), frame(bird=True)]


def invoice_lines(number):
    """Neighbours differ in one digit of the number, and perhaps in the total."""
    goods = [f"{word.title()} service    {10 + 7 * row}.00" for row, word in enumerate(WORDS[:8])]
    return ["Harbour Supplies Ltd", f"Invoice 2026-{1000 + number}", *goods, f"Total {276 + number // 3}.00"]


def text_pdf(lines, size):
    text = " ".join(f"({line}) '" for line in lines)
    return pdf_bytes(f"BT /F1 {size} Tf {size * 1.5} TL 60 780 Td {text} ET", box="0 0 595 842")


def screenshot(number):
    """One application. Neighbours differ in the clock, or in the colour of a button."""
    picture = Image.new("RGB", (1600, 900), "#f4f5f7")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(20)
    pen.rectangle((0, 0, 260, 900), "#23272f")
    pen.rectangle((1380, 820, 1560, 870), ("#d04040", "#209040")[number % 2])
    pen.text((1500, 16), f"10:{number // 2:02}", "black", font)
    for row, word in enumerate(WORDS):
        pen.text((24, 40 + 44 * row), word.title(), "white", font)
        pen.text((300, 70 + 44 * row), " ".join(WORDS[row:] + WORDS[:row]), "#202020", font)
    return picture


def icon(corners):
    picture = Image.new("RGBA", (128, 128))
    ImageDraw.Draw(picture).regular_polygon((64, 64, 50), corners, fill="white")
    return picture


def fill(folder, photos, seed=0):
    """Write the set. A file's name starts with its original's, up to a tilde."""
    folder.mkdir(parents=True)
    chance, kinds = random.Random(seed), list(COPIES)

    def add(name, picture, **options):
        picture.save(folder / name, compress_level=1, **options)
        for kind in chance.sample(kinds, chance.choice((0, 1, 1, 2))):
            change, options = COPIES[kind]
            change(mtmd.read_image(folder / name)).save(
                folder / f"{name}~{kind}", compress_level=1, **options
            )

    add_photo = partial(add, quality=92)
    for number, photo in enumerate(map(mtmd.read_image, photos)):
        for shot, frame in enumerate(burst(photo, chance)):
            add_photo(f"burst-{number}-{shot}.jpg", frame)
        for part in range(6):
            left, top = (side * chance.uniform(0, 0.4) for side in photo.size)
            add_photo(
                f"photo-{number}-{part}.jpg", photo.crop((left, top, left + photo.width * 0.6, photo.height))
            )
    for number in range(30):
        (folder / f"pdf-{number}.pdf").write_bytes(text_pdf(invoice_lines(100 + number), 12))
        add(f"invoice-{number}.png", mtmd.read_image(text_pdf(invoice_lines(number), 12)))
        add(f"screenshot-{number}.png", screenshot(number))
        page = mtmd.read_image(text_pdf([" ".join(chance.choices(WORDS, k=16)) for _ in range(45)], 10))
        add_photo(f"page-{number}.jpg", scanned(page, number) if number % 2 else page)
    for corners in range(3, 9):
        icon(corners).save(folder / f"icon-{corners}.png")

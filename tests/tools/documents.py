"""Drawn documents whose contents are known."""

import io
import random
import re

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

RECEIPT_PROMPT = "Read this receipt. Give the shop, the date and the total as JSON."
RECEIPT_SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 40},
        "date": {"type": "string", "format": "date"},
        "total": {"type": "number", "minimum": 0, "maximum": 9999, "multipleOf": 0.01},
    },
    "required": ["shop", "date", "total"],
}
_SHOPS = "Corner Bakery", "Green Grocer", "Harbour Cafe", "Mill Market", "Station Deli"
_GOODS = "Bread", "Milk", "Apples", "Coffee", "Cheese", "Rice", "Tea"


def receipt(seed):
    """Return its picture, and its fields."""
    chance = random.Random(seed)
    prices = {name: chance.randrange(100, 2000) / 100 for name in chance.sample(_GOODS, 3)}
    date = f"2026-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}"
    fields = {"shop": chance.choice(_SHOPS), "date": date, "total": round(sum(prices.values()), 2)}
    picture = Image.new("RGB", (420, 560), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(30)
    pen.text((210, 60), fields["shop"], "black", ImageFont.load_default(40), "mm")
    pen.text((210, 120), f"Date: {date}", "black", font, "mm")
    for row, (name, price) in enumerate([*prices.items(), ("TOTAL", fields["total"])]):
        top = 200 + 60 * row + 40 * (name == "TOTAL")
        pen.text((40, top), name, "black", font)
        pen.text((380, top), f"{price:.2f}", "black", font, "ra")
    return picture, fields


def report_page():
    """A heading, a sentence and a table."""
    page = Image.new("RGB", (1024, 1024), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(34)
    pen.text((80, 90), "Harbour report", "black", ImageFont.load_default(56), stroke_width=1)
    pen.text((80, 200), "Eleven ships came into the harbour this week.", "black", font)
    for row, cells in enumerate(
        [("Day", "Ships", "Tonnes"), ("Monday", "4", "310"), ("Tuesday", "7", "520")]
    ):
        for column, cell in enumerate(cells):
            left, top = 80 + 280 * column, 320 + 80 * row
            pen.rectangle((left, top, left + 280, top + 80), outline="black", width=2)
            pen.text((left + 20, top + 20), cell, "black", font)
    return page


def scanned(page, seed=0):
    """A page as a cheap scanner gives it: grey, skewed, blurred, noisy, unevenly lit and compressed."""
    chance = np.random.default_rng(seed)
    skewed = page.convert("L").rotate(chance.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=255)
    levels = 0.8 * np.asarray(skewed.filter(ImageFilter.GaussianBlur(0.6))) + np.linspace(25, 37, page.width)
    noisy = (levels + chance.normal(0, 5, levels.shape)).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file).convert("RGB")


def word_distance(text, reference):
    """The edits of words that make one text the other, for each word of the reference. Markup is left out."""
    ours, theirs = (re.findall(r"\w+", re.sub(r"<[^<>]*>", " ", each)) for each in (text, reference))
    costs = range(len(theirs) + 1)
    for count, word in enumerate(ours, 1):
        before, costs = costs, [count]
        for place, other in enumerate(theirs):
            costs.append(min(costs[-1] + 1, before[place + 1] + 1, before[place] + (word != other)))
    return costs[-1] / len(theirs)

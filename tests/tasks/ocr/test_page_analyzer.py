"""Blank page and orientation detection."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

import mtmd
from mtmd.tasks.ocr.page_analyzer import PageAnalyzer
from tests.support import CAT, ROCKET, SUITES, needs
from tests.tools.documents import receipt, scanned

PROSE = "Eleven ships arrived this week, with grain, timber and machines. Two of them were delayed by fog."
PAGES = SUITES / "pages"


def render_text(text, lines=12, size=24, color="black"):
    page = Image.new("RGB", (1240, 1754), "white")
    for line in range(lines):
        row = (text + " ") * 3
        ImageDraw.Draw(page).text(
            (120, 140 + 1.5 * size * line), row[7 * line :][:70], color, ImageFont.load_default(size)
        )
    return page


def detect_all_rotations(page):
    return [PageAnalyzer(page.rotate(-90 * count, expand=True)).detect_quarter_turns() for count in range(4)]


@pytest.mark.parametrize(
    "create_page",
    [
        lambda: render_text(PROSE),
        lambda: render_text(PROSE, lines=1),
        lambda: render_text(PROSE.upper()),
        lambda: render_text("12.50 803.10 7.25 1940.00 66.95"),
        lambda: ImageOps.invert(render_text(PROSE)),
        lambda: receipt(1)[0],
    ],
)
def test_scan_orientation_is_detected(create_page):
    assert detect_all_rotations(scanned(create_page())) == [0, 1, 2, 3]


@needs("pypdfium2")
@pytest.mark.skipif(not PAGES.exists(), reason="the public suites are missing")
def test_public_page_orientation_is_detected():
    for name in ("2305.03393v1-pg9", "code_and_formula", "ocr_test"):
        assert detect_all_rotations(scanned(mtmd.read_image(mtmd.pages(PAGES / f"{name}.pdf")[0]))) == [
            0,
            1,
            2,
            3,
        ], name
    rotated = (mtmd.read_image(PAGES / f"ocr_test_rotated_{angle}.pdf") for angle in (90, 180, 270))
    assert [PageAnalyzer(page).detect_quarter_turns() for page in rotated] == [3, 2, 1]


def test_photo_is_neither_blank_nor_rotated():
    for analyzer in map(PageAnalyzer, map(mtmd.read_image, (CAT, ROCKET))):
        assert not analyzer.is_blank()
        assert analyzer.detect_quarter_turns() == 0


def test_dust_holes_and_shadows_leave_a_page_blank():
    draw = ImageDraw.Draw(page := Image.new("RGB", (1240, 1754), "white"))
    assert PageAnalyzer(page).is_blank()
    for x, y in np.random.default_rng(0).integers(0, 1240, (40, 2)).tolist():
        draw.ellipse((x, y, x + 3, y + 3), "black")
    for top in (600, 1100):
        draw.ellipse((50, top, 85, top + 35), "black")
    draw.rectangle((0, 0, 12, 1754), "black")
    assert PageAnalyzer(scanned(page)).is_blank()
    assert all(
        PageAnalyzer(Image.new("RGB", size, "black")).is_blank() for size in ((1, 1), (3000, 1), (800, 600))
    )


@pytest.mark.parametrize(
    ("text", "position", "color"),
    [("7", (600, 800), "black"), ("Draft", (20, 20), "black"), ("In pencil", (600, 800), "#bbb")],
)
def test_minimal_text_is_not_blank(text, position, color):
    ImageDraw.Draw(page := Image.new("RGB", (1240, 1754), "white")).text(
        position, text, color, ImageFont.load_default(22)
    )
    assert not PageAnalyzer(scanned(page)).is_blank()


@pytest.mark.parametrize("size", [10, 24, 34])
def test_max_letters_bounds_the_letter_count(size):
    assert (
        12 * 70 < PageAnalyzer(scanned(render_text(PROSE, size=size))).estimate_max_letters() < 12 * 70 * 20
    )


@pytest.mark.parametrize("cell", ["7", "42", "318", "1'250'000", '"name": "ann",', "'a' 'b'"])
def test_upright_columns_and_quotation_marks_are_not_rotated(cell):
    draw = ImageDraw.Draw(page := Image.new("RGB", (1240, 1754), "white"))
    for row, column in np.ndindex(30, 5):
        draw.text((120 + 200 * column, 300 + 34 * row), cell, "black", ImageFont.load_default(24))
    assert PageAnalyzer(scanned(page)).detect_quarter_turns() == 0


@pytest.mark.parametrize(
    ("color", "background", "size"),
    [("#f00", "#008200", 24), ("#e8e8e8", "white", 24), ("black", "white", 8)],
)
def test_faint_or_tiny_text_is_detected(color, background, size):
    page = Image.composite(
        *(Image.new("RGB", (1240, 1754), c) for c in (background, color)),
        render_text(PROSE, size=size).convert("L"),
    )
    assert not PageAnalyzer(page).is_blank()
    assert PageAnalyzer(page).estimate_max_letters() > 12 * 70

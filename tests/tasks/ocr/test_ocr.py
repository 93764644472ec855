"""`load_ocr`, with a text model whose replies are scripted."""

import numpy as np
import pytest
from PIL import Image

import mtmd
from mtmd.media.decoding import ReadOptions
from mtmd.tasks.ocr.ocr import is_looping
from mtmd.tasks.ocr.prepared_page import prepare_page
from tests.support import level_gap, needs, needs_native
from tests.tasks.ocr.test_page_analyzer import PROSE, render_text
from tests.tools.documents import receipt
from tests.tools.media import pdf_bytes

PAGE, BLANK, LOOP = render_text(PROSE), Image.new("RGB", (300, 400), "white"), "- - " * 1500
TEXT = "BT /F1 12 Tf 20 50 Td (Eleven ships came.) Tj ET"


@pytest.fixture(scope="module")
def ocr(tiny):
    return mtmd.load_ocr(tiny("qwen3vl")[0], image_max_tokens=16, context=8000)


@pytest.mark.parametrize(
    ("name", "prompt", "expected"),
    [
        ("paddleocr", "OCR:", "\\# A"),
        ("glm_ocr", "Text Recognition:", "# A"),
        ("glm4v", "Transcribe this page", "# A"),
        ("smolvlm", "Transcribe this page", "# A"),
        ("lightonocr", "", "# A"),
    ],
)
def test_each_family_uses_its_ocr_config(tiny, model, name, prompt, expected):
    model.replies = ["# A"]
    [page] = mtmd.load_ocr(tiny(name)[0], image_max_tokens=64).read(PAGE)
    assert page.markdown == expected
    assert page.raw == "# A"
    assert page.finish_reason == "stop"
    assert page.warnings == ()
    assert prompt in model.prompts[0]
    assert ("Transcribe" in model.prompts[0]) == ("Transcribe" in prompt)


def test_pages_keep_their_order_and_blank_pages_skip_the_model(ocr, model):
    model.replies = ["first " * 20, "second"]
    pages = list(ocr.read(iter([PAGE, BLANK, np.asarray(PAGE)])))
    assert [page.markdown for page in pages] == ["first " * 19 + "first", "", "second"]
    assert model.most_at_once == 2


def test_page_is_rotated_unless_upright_is_false(tiny, ocr, model):
    def get_media_key(reader, page):
        model.replies = ["a"]
        list(reader.read(page))
        [key] = model.job.embeddings
        return key

    without_rotation = mtmd.load_ocr(tiny("qwen3vl")[0], image_max_tokens=16, upright=False)
    page = receipt(1)[0]
    assert {get_media_key(ocr, page.rotate(angle, expand=True)) for angle in (0, 90, 180, 270)} == {
        get_media_key(without_rotation, page)
    }
    assert get_media_key(without_rotation, page.rotate(180)) != get_media_key(ocr, page)


def test_loop_is_aborted_and_page_is_retried(ocr, model):
    model.replies = [LOOP, "Read."]
    [page] = ocr.read(PAGE)
    assert page.markdown == "Read."
    assert page.finish_reason == "stop"
    assert model.tokens < 1000


def test_repetitive_page_succeeds_on_retry(ocr, model):
    model.replies = [table := "| 0 | 0 |\n" * 120] * 2
    assert next(ocr.read(PAGE)).markdown == table.strip()


def test_is_looping_detects_only_long_repetition():
    paragraph = " ".join(map(str, range(100)))
    assert not is_looping(paragraph * 5, 1)
    assert is_looping("Start " + paragraph * 7, 1)
    assert is_looping("".join(f"<text><loc_{n}><loc_9><loc_9><loc_9>Same</text>" for n in range(40)), 1)
    assert not is_looping("<ecel>" * 500, 1)
    assert not is_looping("".join(f"<fcel>{n}<ecel><nl>" for n in range(2000)), 1)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [(LOOP, "loop"), (" ".join(map(str, range(1500))), "invented")],
    ids=["loop", "invented"],
)
def test_failed_page_is_marked_and_omits_model_output(ocr, model, reply, reason):
    model.replies = [reply] * 3
    with pytest.warns(UserWarning, match="not read: the model"):
        [page] = ocr.read(render_text(PROSE, lines=1))
    assert page.finish_reason == reason
    assert model.replies == []
    assert page.markdown.startswith("> **This page could not be read:** the model")
    assert reply[:8] in page.raw
    assert reply[:8] not in page.markdown


def test_reply_truncated_by_context_is_a_failure(tiny, model):
    model.replies = [" ".join(map(str, range(200)))] * 3
    with pytest.warns(UserWarning, match="did not end"):
        [page] = mtmd.load_ocr(tiny("qwen3vl")[0], image_max_tokens=16, context=300).read(PAGE)
    assert page.finish_reason == "length"


def test_damaged_page_is_marked_and_others_are_read(ocr, model):
    model.replies = ["Read."]
    with pytest.warns(UserWarning, match="not read"):
        pages = list(ocr.read([b"not an image", PAGE]))
    assert [page.finish_reason for page in pages] == ["error", "stop"]
    with pytest.raises(mtmd.MediaError, match="no such file"):
        ocr.read("missing.pdf")
    with pytest.raises(mtmd.MediaError, match="select"):
        ocr.read([PAGE], select=1)


@needs_native
@needs("pypdfium2")
def test_text_layer_is_the_prediction_and_the_fallback(ocr, model):
    model.replies = ["Other, longer words", LOOP, LOOP, LOOP]
    with pytest.warns(UserWarning, match="page=3: not read"):
        succeeded, failed = ocr.read(pdf_bytes(TEXT, TEXT, TEXT), select="2-")
    assert succeeded.name == "the given bytes#page=2"
    assert succeeded.markdown == "Other, longer words"
    assert failed.markdown.endswith("own text follows.\n\nEleven ships came.")
    drafted = [token for token in model.job.proposer._corpus if token >= 0]
    assert "Eleven ships came." in ocr._model.tokenizer.detokenize(drafted)
    assert model.most_at_once == 1


@needs("pypdfium2")
@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", ["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"])
def test_digital_page_is_rotated_by_its_text_angle(matrix, rotate):
    def render_page(matrix, rotate):
        content = f"BT /F1 20 Tf {matrix} 100 100 Tm (777) Tj ET"
        [page] = mtmd.pages(pdf_bytes(content, box="0 0 200 200", page_extra=f"/Rotate {rotate}"))
        return prepare_page(page, ReadOptions(), 200, upright=True).image

    assert level_gap(render_page(matrix, rotate).reduce(10), render_page("1 0 0 1", 0).reduce(10)).max() < 25


@needs("pypdfium2")
def test_reply_with_low_coverage_is_a_failure(ocr, model):
    model.replies = ["", "```sql\n```", "El"]
    with pytest.warns(UserWarning, match="left out most"):
        [page] = ocr.read([pdf_bytes(TEXT)])
    assert page.finish_reason == "incomplete"
    assert page.markdown.endswith("Eleven ships came.")


@needs("pypdfium2")
def test_best_coverage_is_kept_and_partial_coverage_warns(ocr, model):
    model.replies = ["Eleven", "Eleven ships came", "Eleven", "Eleven ships", LOOP]
    with pytest.warns(UserWarning, match="page=2: the model left out about 27%"):
        complete, partial = ocr.read(pdf_bytes(TEXT, TEXT))
    assert complete.markdown == "Eleven ships came"
    assert complete.warnings == ()
    assert partial.raw == "Eleven ships"
    assert partial.finish_reason == "stop"
    assert "<!-- the model left out" in partial.markdown


def test_document_in_a_list_expands_to_its_pages(ocr, tmp_path):
    BLANK.save(tiff := tmp_path / "a.tiff", save_all=True, append_images=[BLANK.copy()])
    BLANK.save(png := tmp_path / "b.png")
    assert [page.name for page in ocr.read([tiff, png])] == [f"{tiff}#page=1", f"{tiff}#page=2", str(png)]

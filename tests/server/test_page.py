"""The page, in headless Chromium."""

import base64
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from mtmd.chat.reply import advance_stream
from tests.index.conftest import embed, siglip  # noqa: F401
from tests.index.test_hits import document, panning
from tests.support import CAT, ROCKET, WIDE, needs, needs_programs, script
from tests.tools.browser import chromium
from tests.tools.media import write_video
from tests.tools.serving import serving

pytestmark = [needs("fastapi"), needs("av"), needs("pypdfium2"), needs_programs("chromium")]
MARKUP = "<img src=x onerror=alert(1)>"
GIVE_A_FILE = """([kind, content]) => {
  const files = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0));
  files.items.add(new File([bytes], "given.png", {type: "image/png"}));
  const Kind = kind == "drop" ? DragEvent : ClipboardEvent;
  dispatchEvent(new Kind(kind, {dataTransfer: files, clipboardData: files}));
}"""


@pytest.fixture(scope="module")
def visit():
    """Open a server's page at a phone's width. No script may fail, and nothing may be too wide."""
    with chromium() as browser:

        @contextmanager
        def opened(server):
            with browser.new_context(viewport={"width": 360, "height": 700}) as context:
                page, faults = context.new_page(), []
                page.on("pageerror", lambda error: faults.append(error))
                page.on("console", lambda m: faults.append(m.text) if "Policy" in m.text else None)
                page.goto(str(server.base_url))
                yield page
                assert page.evaluate(
                    "[...document.querySelectorAll('html, section')].every(e => e.scrollWidth <= 360)"
                )
                assert faults == []

        yield opened


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


def give(page, kind, path):
    page.evaluate(GIVE_A_FILE, [kind, base64.b64encode(path.read_bytes()).decode()])


def test_a_chat_about_dropped_pasted_and_picked_files(visit, expect, calling_chat, monkeypatch, tmp_path):
    script(calling_chat, monkeypatch, MARKUP)
    (pdf := tmp_path / f"{MARKUP}.pdf").write_bytes(document("a", "b"))
    with serving(calling_chat) as server, visit(server) as page:
        expect(page.locator("#prompt")).to_be_focused()
        expect(page.locator("nav")).to_be_hidden()
        give(page, "drop", WIDE)
        give(page, "paste", WIDE)
        page.locator("#files").set_input_files(pdf)
        page.get_by_placeholder("All pages").last.fill("3")
        page.locator("#prompt").fill("What is it?")
        page.keyboard.press("Enter")
        expect(page.locator("#ask-error")).to_contain_text("there is no page 3")
        expect(page.locator("#prompt")).to_have_value("What is it?")
        page.get_by_placeholder("All pages").last.fill("2")
        page.keyboard.press("Enter")
        expect(page.locator(".status")).to_contain_text(f"{len(MARKUP)} out ·")
        expect(page.locator(".assistant")).to_contain_text(MARKUP)
        page.locator("#prompt").fill("And then?")
        page.keyboard.press("Enter")
        expect(page.locator(".status").nth(1)).to_contain_text("out ·")
        expect(page.locator("#messages img:visible")).to_have_count(2)
    assert f"What is it?<|im_end|>\n<|im_start|>assistant\n{MARKUP}" in calling_chat.last_prompt


def test_a_reply_can_be_stopped_and_a_lost_server_loses_nothing(visit, expect, calling_chat, monkeypatch):
    script(calling_chat, monkeypatch, "word " * 99)
    stopped = threading.Event()
    monkeypatch.setattr(
        "mtmd.server.service.advance_stream",
        lambda s: (s.reply.text and stopped.wait(60), advance_stream(s))[1],
    )
    with serving(calling_chat) as server, visit(server) as page:
        page.locator("#prompt").fill("Go on")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant p").nth(1)).to_have_text("w")
        page.keyboard.press("Escape")
        expect(page.locator(".status")).to_contain_text("Stopped")
        stopped.set()
        page.context.set_offline(True)
        page.keyboard.type("Again\n")
        expect(page.locator("#ask-error")).to_contain_text("Check that mtmd serve is running")
        expect(page.locator("#prompt")).to_have_value("Again")


@pytest.mark.parametrize("key", [None, "sé cret"])
def test_a_hit_opens_at_its_moment_and_leads_on(visit, expect, plain_chat, embed, key):  # noqa: F811
    Path("photos/rocket.jpg").unlink()
    shutil.copy(WIDE, f"photos/{MARKUP}.png")
    Path("photos/a.pdf").write_bytes(document("Zanzibar <b>cloves</b>"))
    write_video(
        "photos/film.webm", panning(CAT, 5) + panning(ROCKET, 3), 4, codec="libvpx", settings={"b": "1M"}
    )
    panning(ROCKET, 1)[0].save("query.png")
    embed()
    with serving(plain_chat, index=Path("index"), api_key=key) as server, visit(server) as page:
        for typed in ("wrong", key) if key else ():
            expect(page.locator("#key")).to_be_focused()
            page.locator("#key").fill(typed)
            page.keyboard.press("Enter")
            expect(page.locator("#key-error")).to_be_visible(visible=typed != key)
        expect(page.locator("#query")).to_be_focused()
        page.keyboard.type("zanzibar\n")
        expect(page.locator("#hits li").first).to_contain_text("Zanzibar <b>cloves</b>")
        expect(page.locator("#hits")).to_contain_text(MARKUP)
        expect(page.locator("#hits img")).to_have_count(6)
        give(page, "drop", Path("query.png"))
        expect(page.locator("#hits li").first).to_contain_text("at 0:05")
        for press in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(press)
        expect(page.locator("#viewer video")).to_have_js_property("currentTime", 5)
        page.get_by_text("Find similar").click()
        expect(page.locator("#search-status")).to_contain_text("like film.webm at 0:05")
        page.locator("#hits button").first.click()
        page.get_by_text("Ask about this").click()
        expect(page.locator("#attachments")).to_contain_text("film.webm at 0:05")
        expect(page.locator("#prompt")).to_be_focused()


def test_an_encoder_alone_says_what_it_is(visit, expect, encoder):
    with serving(encoder=encoder) as server, visit(server) as page:
        expect(page.locator("#notice")).to_contain_text("only gives embeddings")
        expect(page.locator("#prompt")).to_be_hidden()

"""Check that every relative link, image and anchor in the Markdown documentation resolves."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
PARSER = MarkdownIt("commonmark").enable("table")
HTML_URL = re.compile(r'\b(?:href|src)="([^"]*)"')


def iter_urls(tokens):
    """Yield the target of each link and image, including those in raw HTML."""
    for token in tokens:
        if token.type in ("html_block", "html_inline"):
            yield from HTML_URL.findall(token.content)
        elif url := token.attrGet("href") or token.attrGet("src"):
            yield url
        yield from iter_urls(token.children or ())


def collect_anchors(markdown):
    """Return the anchors that GitHub generates for the headings of `markdown`."""
    tokens = PARSER.parse(markdown)
    slug_counts = Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            children = tokens[index + 1].children
            title = "".join(child.content for child in children if child.type in ("text", "code_inline"))
            slug_counts[re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{n}" if n else slug for slug, count in slug_counts.items() for n in range(count)}


def find_broken_links(page):
    """Return the relative URLs in `page` whose file or anchor does not exist."""
    broken_urls = []
    for url in iter_urls(PARSER.parse(page.read_text(encoding="utf-8"))):
        parts = urlsplit(url)
        if parts.scheme or parts.netloc:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        anchor = unquote(parts.fragment)
        if not target.exists():
            broken_urls.append(url)
            continue
        if anchor and anchor not in collect_anchors(target.read_text(encoding="utf-8")):
            broken_urls.append(url)
    return broken_urls


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `mtmd.load(source, ...)`\n## Limits\n## Limits\n"
        "[a](#mtmdloadsource-) [b](page.md#limits-1) [c](https://example.com/missing)\n"
        '[d](#limits-2) ![e](missing.png) <img src="missing.jpg">\n'
    )
    assert find_broken_links(page) == ["#limits-2", "missing.png", "missing.jpg"]

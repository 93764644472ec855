"""Conversion of model output to Markdown, checked with a CommonMark parser and against docling-core."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mtmd.tasks.markdown import elements
from mtmd.tasks.markdown.doctags import convert_doctags
from mtmd.tasks.markdown.sanitizer import convert_plain_text, sanitize_markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
BOX = "<loc_1><loc_2><loc_30><loc_40>"
MARKUP_FRAGMENTS = [
    *"#>-+*_`~[]()!<>&;|\\=:.1a ",
    "<b>",
    "</text>",
    "<text>",
    "&amp;",
    "[a](b)",
    "---",
    "1. ",
    "```",
    "-->",
]
MARKUP = st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1, max_size=8).map("".join).filter(str.strip)


def create_element(tag, content):
    return f"<{tag}>{BOX}{content}</{tag}>"


def parse_blocks(markdown):
    """Return the block types, and the text of each inline run, which must contain no markup."""
    tokens = PARSER.parse(markdown)
    runs = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for run in runs for child in run} <= {"text"}, markdown
    blocks = [token.tag or token.type for token in tokens if token.nesting >= 0 and token.type != "inline"]
    return blocks, ["".join(child.content for child in run) for run in runs]


PAGE = "\n".join(
    [
        "<doctag>" + create_element("page_header", "Annual report"),
        create_element("title", "Harbour"),
        create_element("section_header_level_1", "Ships"),
        create_element("text", "Eleven came, at $5 or $6 a tonne, with H$_{2}$O."),
        "<unordered_list>" + create_element("list_item", "· Grain"),
        "<ordered_list>"
        + create_element("list_item", "Wheat")
        + create_element("list_item", "Rye")
        + "</ordered_list>",
        create_element("list_item", "Timber") + "</unordered_list>",
        create_element(
            "otsl",
            "<ched>Day<ched>Load<lcel><nl><fcel>Mon<fcel>4<ecel><nl><ucel><fcel>7<fcel>2<nl>"
            + create_element("caption", "Table 1"),
        ),
        create_element("formula", "a ^ { 2 } = b"),
        create_element("code", "<_Python_>if a < b:\n    print(a)\n"),
        create_element("picture", "<logo>" + create_element("caption", "Our flag")),
        create_element("checkbox_selected", "Paid"),
        "</doctag>",
    ]
)
MARKDOWN = """<!-- header: Annual report -->

# Harbour

## Ships

Eleven came, at \\$5 or \\$6 a tonne, with H$_{2}$O.

- Grain
  1. Wheat
  2. Rye
- Timber

Table 1

| Day | Load | Load |
| --- | --- | --- |
| Mon | 4 |  |
| Mon | 7 | 2 |

$$a ^ { 2 } = b$$

```python
if a < b:
    print(a)
```

<!-- picture -->

Our flag

- [x] Paid"""


def test_every_element_type_is_converted():
    assert convert_doctags(PAGE) == MARKDOWN


@pytest.mark.slow
def test_words_match_docling_core():
    from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

    page = re.sub(r"<ordered_list>.*</ordered_list>\n|<checkbox_selected>.*\n|<picture>.*\n", "", PAGE)
    reference = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([page], None))
    actual, expected = (
        re.findall(r"[^\W_]+", re.sub("<!--.*?-->|```.*", "", text))
        for text in (convert_doctags(page), reference.export_to_markdown())
    )
    assert actual == expected


@settings(max_examples=400)
@given(MARKUP)
@example("[a]: b")
@example("a ##")
@example("12) a")
def test_literal_markup_is_escaped(text):
    plain = " ".join(text.split())
    after = create_element("text", "end")
    assert parse_blocks(convert_doctags(create_element("text", text) + after)) == (["p", "p"], [plain, "end"])
    assert parse_blocks(convert_doctags(create_element("title", text))) == (["h1"], [plain])
    assert parse_blocks(convert_doctags(create_element("list_item", f"· {text}"))) == (
        ["ul", "li", "p"],
        [plain],
    )
    assert parse_blocks(convert_doctags(create_element("otsl", f"<fcel>{text}<fcel>b<nl>")))[1] == [
        plain,
        "b",
    ]
    assert parse_blocks(convert_doctags(create_element("page_footer", text) + after)) == (
        ["html_block", "p"],
        ["end"],
    )
    [fence] = PARSER.parse(convert_doctags(create_element("code", text)))
    assert fence.content == text + "\n"
    assert elements.format_comment(text).count("-->") == 1


@pytest.mark.parametrize(
    "reply",
    [
        "<doctag>Lost words",
        f"<doctag><text>{BOX}Lost words",
        create_element("new_kind", "Lost words"),
        f"{BOX}Lost words",
    ],
)
def test_text_outside_known_tags_is_kept(reply):
    assert convert_doctags(reply) == "Lost words"


def test_model_markdown_is_normalized():
    reply = (
        "```markdown\n# Title\n\n**Bold** \\( x^2 \\)\n\\[ a = b \\]\n![image](image_1.png)\n"
        '<table><tr><th rowspan="2">A</th><th colspan="2">B &amp; C</th></tr>'
        "<tr><td>1|2</td><td><b>3</b></td></tr></table>\n```"
    )
    assert sanitize_markdown(reply) == (
        "# Title\n\n**Bold** $x^2$\n\n$$a = b$$\n\n<!-- picture -->\n\n"
        "| A | B & C | B & C |\n| --- | --- | --- |\n| A | 1\\|2 | 3 |"
    )
    assert sanitize_markdown("Code:\n```c\n#include <a.h>") == "Code:\n\n```c\n#include <a.h>\n```"
    assert (
        convert_plain_text("# 1 \\(x_1\\)\nnext\n\n<fcel>a<fcel>b<nl>")
        == "\\# 1 $x_1$\nnext\n\n| a | b |\n| --- | --- |"
    )


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from(
            [*MARKUP_FRAGMENTS, "\n", "\n\n", "$", "<script>", "![a](http://b)", "<table>", "<td>"]
        )
    ).map("".join)
)
def test_output_has_no_active_tag_link_or_unclosed_block(reply):
    for convert in (sanitize_markdown, convert_plain_text, convert_doctags):
        html = PARSER.render(convert(reply) + "\n\nend")
        assert html.endswith("<p>end</p>\n")
        assert not re.search("<(a |img|script|b>|text>)", html)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            "<table><tr><td>10<sup>3</sup><td>if a<b and c<td><![x]></table>",
            "| 10$^{3}$ | if a\\<b and c | \\<![x]> |",
        ),
        ("$a<b$ and `List<int>`, x<sup>2</sup>", "$a< b$ and `List<int>`, x<sup>2</sup>"),
        ("see \\[1\\] and \\[2\\]", "see \\[1\\] and \\[2\\]"),
        ("The <table> tag.\n\n# Head", "The \\<table> tag.\n\n# Head"),
        ("- a\n    ```\n    if b:\n      c\n    ```", "- a\n\n```\nif b:\n  c\n```"),
        ("![x](a.png) <img src=x>", "<!-- picture -->\n\n\\<img src=x>"),
        ("<br>\r<img src=x>", "\\<br>\n\\<img src=x>"),
    ],
)
def test_sanitizing_preserves_meaning(reply, expected):
    assert sanitize_markdown(reply).removesuffix("\n| --- | --- | --- |") == expected


def create_ordered_list(*items):
    inner = "".join(item if "<" in item else create_element("list_item", item) for item in items)
    return f"<ordered_list>{inner}</ordered_list>"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (create_element("inline", "<text>Let</text><formula>x</formula><text>be.</text>"), "Let ${x}$ be."),
        (
            create_element("chart", "<bar_chart><otsl><fcel>a<nl></otsl>"),
            "<!-- picture -->\n\n| a |\n| --- |",
        ),
        (
            create_element(
                "otsl", create_element("caption", "T") + "<fcel>" + create_element("text", "a") + "<nl>"
            ),
            "T\n\n| a |\n| --- |",
        ),
        (create_element("code", "a" + create_element("caption", "Listing")), "```\na\n```\n\nListing"),
        (create_element("text", "PATH=$HOME/*a*/x_y:$PATH"), "PATH=\\$HOME/\\*a\\*/x_y:\\$PATH"),
        (create_ordered_list("(c) b", "2.1 b"), "- (c) b\n- 2.1 b"),
        (
            create_ordered_list(create_ordered_list("a"), "100. b", create_ordered_list("c")),
            "1. a\n100. b\n     1. c",
        ),
        (f"<text>{BOX}a" * 500, "\n\n".join("a" * 500)),
    ],
    ids=range(8),
)
def test_nested_and_unclosed_doctags(reply, expected):
    assert convert_doctags(reply) == expected

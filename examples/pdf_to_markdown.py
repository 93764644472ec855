"""Print a PDF as Markdown: `python pdf_to_markdown.py FILE.pdf`. It needs the pdf extra."""

import sys

import mtmd

for page in mtmd.load_ocr().read(sys.argv[1]):
    print(page.markdown, end="\n\n")

"""Ask about each page of a PDF: `python ask_pdf.py [FILE [QUESTION]]`. It needs the pdf extra."""

import io
import sys
from pathlib import Path

import mtmd


def two_photos():
    cat, rocket = (mtmd.read_image(Path(__file__).with_name(name)) for name in ("cat.png", "rocket.jpg"))
    cat.save(file := io.BytesIO(), "PDF", save_all=True, append_images=[rocket])
    return file.getvalue()


document = sys.argv[1] if len(sys.argv) > 1 else two_photos()
question = sys.argv[2] if len(sys.argv) > 2 else "What does this page show?"

chat = mtmd.load_chat()
for page in mtmd.pages(document):
    print(f"page {page.number}: {chat.generate(question, page, image_max_tokens=320, max_new_tokens=40)}")

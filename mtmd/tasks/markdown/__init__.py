"""Conversion of OCR output to Markdown, with the page's own text escaped."""

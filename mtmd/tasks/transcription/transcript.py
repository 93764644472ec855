"""Timed text, and the files that players and people read."""

import html
from collections.abc import Iterable, Iterator
from typing import NamedTuple

TRANSCRIPT_FORMATS = "txt", "srt", "vtt"


class Segment(NamedTuple):
    """The text that was spoken from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


class Transcript(list[Segment]):
    """A recording's segments, in order."""

    language: str | None = None
    """Its code, such as "en". It is None if nobody spoke and none was given."""
    duration: float = 0.0

    @property
    def text(self) -> str:
        return " ".join(segment.text for segment in self)


def format_transcript(
    segments: Iterable[Segment], file_format: str, *, timestamps: bool = True
) -> Iterator[str]:
    """Yield a file piece by piece. Text that resembles subtitle markup is escaped."""
    if file_format == "vtt":
        yield "WEBVTT\n\n"
    for number, (start, end, text) in enumerate(segments, 1):
        times = f"{_format_timestamp(start)} --> {_format_timestamp(end)}"
        if file_format == "srt":  # which has no escapes, so a word joiner separates the characters
            plain = text.replace("<", "<\u2060").replace("{", "{\u2060").replace("-->", "--\u2060>")
            yield f"{number}\n{times.replace('.', ',')}\n{plain}\n\n"
        elif file_format == "vtt":
            yield f"{times}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"[{times}] {text}\n" if timestamps else f"{text}\n"


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

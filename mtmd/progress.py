"""Progress bars on stderr."""

import sys
from typing import NoReturn, TextIO, cast

from tqdm import tqdm

_DELAY_SECONDS = 1.5
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_COUNTING_FORMAT = "{desc} {n}/{total} |{bar}| {elapsed}<{remaining}, {rate_fmt}"


def progress_bar(
    label: str, total: float, shown: bool | None, hint: str = "", bar_format: str = _FORMAT
) -> "tqdm[NoReturn]":
    """Return a bar that appears once the work proves slow. `shown=None` means on a terminal only."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        postfix=hint,
        bar_format=bar_format,
        delay=_DELAY_SECONDS,
        disable=not (on_terminal if shown is None else shown),
        mininterval=0.1 if on_terminal else 2,  # a log keeps every redraw
        leave=False,
        file=sys.stderr if on_terminal else cast(TextIO, _Lines()),
    )


def counting_bar(label: str, total: int, shown: bool | None) -> "tqdm[NoReturn]":
    """Like `progress_bar`, for things that a user would count."""
    return progress_bar(label, total, shown, bar_format=_COUNTING_FORMAT)


class _Lines:
    """In a pipe or a log, each redraw is a line of its own."""

    def write(self, text: str) -> None:
        if (line := text.replace("\x1b[A", "").strip()) and sys.stderr is not None:  # nested bars move up
            print(line, file=sys.stderr, flush=True)


def make_room(bar: "tqdm[NoReturn]") -> None:
    """Take a bar off its line, for a message. It comes back with its next step."""
    if not bar.disable and bar.format_dict["elapsed"] >= _DELAY_SECONDS:
        bar.clear()

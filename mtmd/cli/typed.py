"""Media that only a command takes, because its user typed it: `-` for stdin, and http(s) URLs."""

import argparse
import io
import os
import re
import select
import stat
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import httpx2

import mtmd
from mtmd.cli.running import note
from mtmd.errors import MediaError, brief
from mtmd.files import exists, is_url, split_page

STDIN = "-"
_MOST_BYTES, _MOST_SECONDS, _MOST_SILENCE = 500_000_000, 300, 30


def is_stdin(name: str) -> bool:
    return split_page(name)[0] == STDIN and not exists(STDIN)


def read_remote_inputs(args: argparse.Namespace, names: Collection[str]) -> dict[str, bytes]:
    """Return the content of those `names` that are stdin or a URL, by name without any `#page=N`."""
    if vars(args).get("offline") and (url := next(filter(is_url, names), None)):
        raise MediaError(f"{url}: cannot download it with --offline")
    wanted = dict.fromkeys(split_page(name)[0] for name in names if is_url(name) or is_stdin(name))
    return {name: _read_stdin() if name == STDIN else _download(name) for name in wanted}


def warn_of_unread_stdin() -> bool:
    if has_data := _stdin_has_data():
        note("warning: the data on stdin is not read; to take it as an input, give - among the inputs")
    return has_data


def _stdin_has_data() -> bool:
    """Neither wait nor read: the data may be meant for the loop of a script that runs this command."""
    with suppress(OSError, ValueError, ImportError):
        handle = sys.stdin.fileno()
        status = os.fstat(handle)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(handle, 0, os.SEEK_CUR)
        if not sys.stdin.isatty() and select.select([handle], [], [], 0)[0]:  # also true at its end
            import fcntl
            import termios

            return any(fcntl.ioctl(handle, termios.FIONREAD, bytes(4)))
    return False


def _read_stdin() -> bytes:
    if sys.stdin.isatty():
        raise MediaError("- stands for stdin, which is a terminal; pipe the file in")
    if not (content := sys.stdin.buffer.read()):
        raise MediaError("- stands for stdin, and nothing came on it")
    return content


def _download(url: str) -> bytes:
    if re.match(r"[^/]*//([^/]*|[^/:\[]*:\d*[^\d/].*)@", url):  # not repeated: a password may hold slashes
        raise MediaError("a URL with a user name cannot be fetched; download the file first")
    deadline, content = time.monotonic() + _MOST_SECONDS, io.BytesIO()
    headers = {"User-Agent": f"mtmd/{mtmd.__version__}", "Accept-Encoding": "identity"}
    try:
        with httpx2.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_MOST_SILENCE
        ) as reply:
            if not reply.is_success:
                raise MediaError(f"{url}: cannot fetch it: the host answered {reply.status_code}")
            stated = int(reply.headers.get("Content-Length", 0))
            for chunk in reply.iter_raw():
                content.write(chunk)
                if max(stated, content.tell()) > _MOST_BYTES or time.monotonic() > deadline:
                    break
            else:
                return content.getvalue()
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, ImportError) as error:  # SOCKS needs a package
        raise MediaError(f"{url}: cannot fetch it: {brief(error)}") from error
    limits = f"{_MOST_BYTES / 1e6:g} MB or {_MOST_SECONDS} s"
    raise MediaError(f"{url}: it takes more than the limit of {limits}; download the file first")

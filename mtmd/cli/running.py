"""What every command does around its work: exit codes, and one line for an error."""

import atexit
import errno
import gc
import io
import os
import sys
import threading
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress

from mtmd.errors import Error, Terms, brief, speaking
from mtmd.urls import without_secrets

FLAGS: Terms = {
    "batch_sizes": "-b and -ub",
    "chat_template": "--chat-template",
    "chat_template_file": "--chat-template-file",
    "context": "-c",
    "image_max_tokens": "--image-max-tokens",
    "install": "pip install",
    "lora": "--lora",
    "max_image_pixels": "--max-image-pixels",
    "max_tokens": "--image-max-tokens",
    "mmproj": "--mmproj",
    "model": "-m",
    "pages": "--pages",
    "pool": "--pool",
    "revision": "--revision",
    "speech_model": "--speech-model",
    "text_backend": "--text-backend",
    "threads": "-t",
    "video": "a video, with --video-fps",
    "workers": "--ray-workers",
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_USUAL_THRESHOLD = gc.get_threshold()


def one_line(text: str) -> str:
    """Spell out what could break a line or steer the terminal, as a file's name might."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else repr(c)[1:-1] for c in text)


def note(text: str) -> None:
    print(one_line(without_secrets(text)), file=sys.stderr)


def collect_garbage_again() -> None:
    """Resume collection for a long run, after its imports. A failed input's bytes are held in a cycle."""
    gc.freeze()
    gc.collect()  # which makes Python forget the frozen objects when it times its full sweeps
    gc.set_threshold(*_USUAL_THRESHOLD)


def _skip_last_sweep() -> None:
    """Save a second at exit, except with Triton, whose bindings would report every object as leaked."""
    (gc.unfreeze if "triton" in sys.modules else gc.freeze)()


def _stand_in_for_closed_streams() -> None:
    """Replace the None that Python has for a closed stream. Writing to this stdout still fails."""
    for name, flags, mode in (
        ("stdin", os.O_RDONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def _use_utf8() -> None:
    """Files and pipes carry UTF-8, since a code page would lose characters. A terminal keeps its own."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            errors = "surrogateescape" if stream is sys.stdin else "backslashreplace"
            with suppress(io.UnsupportedOperation):  # it has been read from already
                stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)


def _use_thread_lock_for_tqdm() -> None:
    """tqdm's default lock is a named semaphore, which leaks if a signal terminates the process."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def run(command: Callable[[], int], *, quiet: bool) -> int:
    # Torch and transformers import a million objects, and sweeping them for garbage takes a second.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_sweep)
    _stand_in_for_closed_streams()
    if quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _use_utf8()
    _use_thread_lock_for_tqdm()
    try:
        with warnings.catch_warnings(), speaking(FLAGS):
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            warnings.filterwarnings("ignore", module="PIL")  # it warns of what the reader deals with
            code = command()
            sys.stdout.flush()
            return code
    except Error as error:
        note(f"error: {error.worded(FLAGS)}")
        return 1
    except MemoryError:
        note("error: there is not enough memory; a lower --image-max-tokens or -c takes less")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:  # files have their own messages, so this is nearly always stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails too
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        cause = "it is closed" if error.errno == errno.EBADF else brief(error)
        note(f"error: {error.filename or 'the output'}: {cause}")
        return 1

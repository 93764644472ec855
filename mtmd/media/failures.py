"""A reader's errors. They tell a damaged file from an unsupported one, and both from a bug."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from mtmd.errors import MediaError, brief

NOT_THE_FILES_FAULT = (MediaError, MemoryError, Image.DecompressionBombError, Image.DecompressionBombWarning)
# Decoders have no types of error for these two, only words.
_NO_MEMORY = re.compile(r"out of memory|memory allocation|decoder error -9", re.IGNORECASE)
_NO_SUPPORT = re.compile(r"unsupported|not (yet )?(supported|implemented)", re.IGNORECASE)


def damaged(what: str, detail: str) -> MediaError:
    return MediaError(f"the {what} is truncated or damaged: {detail}")


def unsupported(variant: str, way_out: str = "convert it to PNG or JPEG") -> MediaError:
    return MediaError(f"{variant} is unsupported; {way_out}")


@contextmanager
def decoding(what: str = "picture", raises: type[Exception] = Exception) -> Iterator[None]:
    """Blame the file for what a decoder raises. Wrap only the decoder's call, and none of our code."""
    try:
        yield
    except NOT_THE_FILES_FAULT:
        raise
    except raises as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE) and raises is Exception:
            raise MediaError(f"cannot read: {brief(error)}") from error
        if _NO_MEMORY.search(brief(error)):
            raise MemoryError from error
        if isinstance(error, NotImplementedError) or _NO_SUPPORT.search(brief(error)):
            raise MediaError(f"this variant of {what} is unsupported: {brief(error)}") from error
        raise damaged(what, brief(error)) from error


@contextmanager
def explaining(name: str, what: str = "picture") -> Iterator[None]:
    """Turn whatever goes wrong into a MediaError that starts with the input's name."""
    try:
        yield
    except MediaError as error:
        has_name = not name or re.match(rf"{re.escape(name)}(:|#page=|, frame )", error.reason)
        raise (error if has_name else error.about(name)) from error.__cause__
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise MediaError(f"{name}: too many pixels: {brief(error).partition(', could')[0]}") from error
    except MemoryError as error:
        raise MediaError(f"{name}: there is not enough memory to read the {what}") from error
    except Warning as error:  # the caller has made warnings errors
        raise MediaError(f"{name}: {str(error).removeprefix(name).lstrip(': ')}") from error
    except OSError as error:
        raise MediaError(f"{name}: cannot read: {brief(error)}") from error
    except Exception as error:  # still a MediaError, so that one odd file does not end a batch
        cause = f"{type(error).__name__}: {brief(error)}"
        raise MediaError(f"{name}: a bug in mtmd kept it from reading the {what} ({cause})") from error

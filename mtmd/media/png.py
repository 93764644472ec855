"""PNG metadata that Pillow misses, or for which it would refuse the pixels."""

import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, takewhile
from typing import IO, Any

from PIL import PngImagePlugin

from mtmd.media.profiles import LARGEST_PROFILE, code_points

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SHAPE_THE_PIXELS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # optional by their names, but no mere metadata
_COUNTED = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")  # Pillow limits what these unpack to
_TEXTS_THAT_TURN = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_LENGTHS = {b"pHYs": 9, b"gAMA": 4, b"cHRM": 32, b"sRGB": 1}


def without_faulty_metadata(file: IO[bytes]) -> IO[bytes]:
    """Return the file itself, or a copy without the chunks that a viewer would pass over."""
    faults = list(_faulty_spans(file))
    file.seek(0)
    if not faults:
        return file
    copy = io.BytesIO()
    for start, end in faults:
        copy.write(file.read(start - file.tell()))
        file.seek(end)
    copy.write(file.read())
    copy.seek(0)
    return copy


def colour_info(file: IO[bytes]) -> dict[Any, Any]:
    """Return the code points, which Pillow passes over, or a profile, which may be too large for it."""
    info: dict[Any, Any] = {}
    for kind, length in takewhile(lambda chunk: chunk[0] != b"IDAT", _chunks(file)):
        if kind == b"cICP" and length == 4:  # they outrank a profile
            return {"icc_profile": None} | code_points(*file.read(2))
        if kind == b"iCCP" and not info:
            packed, info["icc_profile"] = _packed_part(kind, file.read(length)) or b"", None
            with suppress(zlib.error):
                info["icc_profile"] = zlib.decompressobj().decompress(packed, LARGEST_PROFILE)
    return info


def may_turn_late(file: IO[bytes]) -> bool:
    """Whether EXIF or XMP follows the pixels, where Pillow finds it only by decoding them."""
    late = dropwhile(lambda chunk: chunk[0] != b"IDAT", _chunks(file))
    return any(kind == b"eXIf" or file.read(32).startswith(_TEXTS_THAT_TURN) for kind, _ in late)


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield each whole chunk's kind and length, with the file at its body."""
    file_end, end = file.seek(0, io.SEEK_END), len(SIGNATURE)
    while True:
        file.seek(end)
        header = file.read(8)
        length, kind = int.from_bytes(header[:4]), header[4:]
        end += length + 12
        if end > file_end or kind == b"IEND" or not kind.isalpha():
            return
        yield kind, length


def _faulty_spans(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    room = PngImagePlugin.MAX_TEXT_MEMORY
    for kind, length in _chunks(file):
        if kind[:1].isupper() or kind in _SHAPE_THE_PIXELS:
            continue
        body, checksum = file.read(length), int.from_bytes(file.read(4))
        is_sound = checksum == zlib.crc32(kind + body) and length == _LENGTHS.get(kind, length)
        if is_sound and kind in _COUNTED:
            packed = _packed_part(kind, body) if room > 0 else None
            unpacked = length if packed is None else _unpacked_length(packed)
            room -= unpacked
            is_sound = room > 0 and (packed is None or unpacked < PngImagePlugin.MAX_TEXT_CHUNK)
        if not is_sound:
            yield file.tell() - length - 12, file.tell()


def _packed_part(kind: bytes, body: bytes) -> bytes | None:
    after_name = body.partition(b"\0")[2]
    if kind in (b"zTXt", b"iCCP"):
        return after_name[1:] if after_name.startswith(b"\0") else b""  # there is only one method
    if kind == b"iTXt" and not after_name.startswith(b"\0"):
        return after_name[2:].split(b"\0", 2)[-1]
    return None


def _unpacked_length(packed: bytes) -> int:
    """Count up to Pillow's limit, which is also the answer for what cannot be unpacked."""
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(packed, limit)) or limit
    except zlib.error:
        return limit

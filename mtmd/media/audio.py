"""What a caller passes as sound, and its samples in one channel at a model's rate."""

import hashlib
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mtmd.errors import MediaError
from mtmd.media.failures import explaining
from mtmd.media.soundtrack import Samples, check_length, decoded, downmixed, resampled
from mtmd.media.source import Source, digest_of, is_source, lasting, name_of, open_source

_RATES, _MOST_CHANNELS, _LOUDEST = range(1000, 768_001), 64, 100
_PIECE = 2**18


class Audio:
    """A recording, a video's sound, or samples.

    Args:
        source: A path, bytes or a binary file. Or an array or a tensor of floats from -1 to 1, or of
            integers that fill their type. Of two axes, the shorter one is the channels.
        rate: The samples a second, for samples alone.
    """

    def __init__(
        self, source: Source | NDArray[Any] | Tensor | list[float], *, rate: int | None = None
    ) -> None:
        self.name, self.rate = name_of(source), rate
        self._source: Path | bytes | Samples
        if isinstance(source, np.ndarray | Tensor | list):
            if not isinstance(rate, Integral) or int(rate) not in _RATES:
                raise MediaError(f"samples need their rate, such as rate=16000, not {rate!r:.40}")
            self._source, self.rate = _one_channel(source), int(rate)
            check_length(len(self._source) / self.rate)
        elif not is_source(source):
            raise MediaError(
                f"a {type(source).__name__} is not sound; pass a file, or samples and their rate"
            )
        elif rate is not None:
            raise MediaError(f"{self.name}: a file states its own rate")
        else:
            with explaining(self.name, "sound"), open_source(source) as file:
                self._source = lasting(source, file)

    def __repr__(self) -> str:
        return f"Audio({self.name!r})"


def samples_of(audio: Audio, rate: int, run: int = _PIECE) -> Iterator[Samples]:
    """Yield runs of that many samples, and then what is left."""
    with explaining(audio.name, "sound"):
        if isinstance(source := audio._source, np.ndarray):
            pieces: Iterable[Samples] = np.split(source, range(_PIECE, len(source), _PIECE))
            pieces = pieces if audio.rate == rate else resampled(pieces, audio.rate or rate, rate)
        else:
            pieces = decoded(source, audio.name, rate)
        waiting, count = list[Samples](), 0
        for piece in pieces:
            waiting.append(piece)
            if (count := count + len(piece)) >= run:
                *runs, rest = np.split(np.concatenate(waiting), range(run, count + 1, run))
                waiting, count = [rest], len(rest)
                yield from runs
        if count:
            yield np.concatenate(waiting)


def file_of(audio: Audio) -> Path | bytes:
    """Return its file, or its samples as bytes."""
    source = audio._source
    return f"{audio.rate}".encode() + source.tobytes() if isinstance(source, np.ndarray) else source


def digest_of_sound(audio: Audio) -> str:
    source = file_of(audio)
    return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else digest_of(source)


def _one_channel(given: Any) -> Samples:
    try:
        if isinstance(given, Tensor):
            given = (given.float() if given.is_floating_point() else given).numpy(force=True)
        values = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise MediaError("samples must be numbers, as many in each channel") from error
    if (
        values.ndim not in (1, 2)
        or not values.size
        or (values.ndim == 2 and min(values.shape) > _MOST_CHANNELS)
    ):
        raise MediaError(f"samples must be [samples] or [channels, samples], not {list(values.shape)}")
    if values.dtype.kind != "f" and values.dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise MediaError(f"samples must be floats, or integers of 8, 16 or 32 bits, not {values.dtype}")
    channels = values[None] if values.ndim == 1 else values.T if len(values) > values.shape[1] else values
    channels = channels.astype(np.float32, copy=False)
    if values.dtype.kind != "f":
        half = 2.0 ** (8 * values.itemsize - 1)
        channels -= half * (values.dtype.kind == "u")  # in place, as integers have just been copied
        channels /= half
    if not (peak := max(-channels.min(), channels.max())) <= _LOUDEST:
        raise MediaError(f"float samples lie from -1 to 1, and these reach {peak:g}")
    return downmixed(channels)

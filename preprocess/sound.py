"""How a model cuts sound into windows of log-mel spectra, which stand for its patches."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from mtmd.config import Config, Preprocessing, ResizeStrategy
from mtmd.config.config import Resample
from mtmd.errors import MediaError
from mtmd.media.audio import Audio, samples_of
from mtmd.types import Layout, Sound


@dataclass(frozen=True, kw_only=True)
class SoundRule(ResizeStrategy):
    """It takes a resize rule's place in a tower for sound."""

    is_for_sound = True
    rate: ClassVar[int]
    fft_size: ClassVar[int]
    hop: ClassVar[int]
    window_spectra: ClassVar[int]
    mel_bins: int
    rows_a_token: int = 1
    padding: Literal["none", "masked", "cut", "kept"] = "none"
    """Of silence that fills the last window: the tower does not see it, or its tokens go, or they stay."""

    @abstractmethod
    def log_mel(self, samples: Tensor) -> Tensor:
        """Return [spectra, bins], of the whole frames in these samples."""

    def count_spectra(self, samples: int) -> int:
        return -(-samples // self.hop)

    def segments(self, audio: Audio) -> tuple[Sound, ...]:
        """Decode the sound once, since only that tells its exact length."""
        samples = sum(map(len, samples_of(audio, self.rate)))
        full, rest = divmod(self.count_spectra(samples), self.window_spectra)
        if not rest:
            full, rest = full - 1, self.window_spectra
        seconds = self.window_spectra * self.hop / self.rate
        parts = (
            self._windows(full, self.window_spectra, seconds),
            self._windows(1, rest, samples / self.rate - full * seconds),
        )
        if not any(part.tokens for part in parts):
            raise MediaError(f"{audio.name}: {samples} samples are too few for one token")
        return tuple(part for part in parts if part.tokens)

    def windows(self, audio: Audio, layout: Layout) -> Iterator[Tensor]:
        """Yield each window's spectra. They are those of the whole sound, mirrored at its two ends."""
        counts = [part.grid.cols for part in layout.sound for _ in range(part.grid.frames)]
        margin, held = self.fft_size // 2, np.empty(0, np.float32)
        runs = chain(samples_of(audio, self.rate), [np.zeros(self._silence(layout), np.float32)])
        for number, count in enumerate(counts):
            needed = (count - 1) * self.hop + self.fft_size
            while len(held) < needed and (run := next(runs, None)) is not None:
                held = np.concatenate([held, run])
            if len(held) < needed - 2 * self.fft_size:
                raise MediaError(f"{audio.name}: the file changed while it was read")
            held = held if number else np.pad(held, (margin, 0), "reflect")
            yield self.log_mel(
                torch.from_numpy(np.pad(held, (0, max(0, needed - len(held))), "reflect")[:needed])
            )
            held = held[count * self.hop :]

    def _silence(self, layout: Layout) -> int:
        last = layout.sound[-1]
        return max(0, last.grid.cols * self.hop - round(last.seconds * self.rate))

    def _windows(self, count: int, spectra: int, seconds: float) -> Sound:
        stored = spectra if self.padding == "none" else self.window_spectra
        heard, whole = -(-spectra // 2), -(-stored // 2)  # the stem halves them
        rows = heard if self.padding == "masked" else whole
        kept = whole if self.padding == "kept" else heard
        tokens = kept // self.rows_a_token if self.padding == "masked" else -(-kept // self.rows_a_token)
        return Sound.of(count, stored, rows, tokens, seconds)

    def plan(self, config: Config, *_: Any, **__: Any) -> NoReturn:
        raise MediaError(f"{config.family} takes audio, not images")

    shrink = draw = plan


class WhisperMel(SoundRule):
    rate, fft_size, hop, window_spectra = 16000, 400, 160, 3000

    def log_mel(self, samples: Tensor) -> Tensor:
        power = _compute_spectra(samples, self.fft_size, self.hop).square()
        return (power @ _slaney_filters(self.mel_bins, self.fft_size, self.rate)).clamp(min=1e-10).log10()

    def windows(self, audio: Audio, layout: Layout) -> Iterator[Tensor]:
        """The loudest value of all sets the floor. Finding it first keeps no window in memory."""
        peak = max(float(window.max()) for window in super().windows(audio, layout))
        return (self.scaled(window, peak) for window in super().windows(audio, layout))

    @staticmethod
    def scaled(log_mel: Tensor, peak: float) -> Tensor:
        return log_mel.clamp(min=peak - 8) / 4 + 1


class MimoMel(SoundRule):
    rate, fft_size, hop, window_spectra = 24000, 960, 240, 6000

    def log_mel(self, samples: Tensor) -> Tensor:
        magnitudes = _compute_spectra(samples, self.fft_size, self.hop)
        return (magnitudes @ _htk_filters(self.mel_bins, self.fft_size, self.rate)).clamp(min=1e-7).log()

    def count_spectra(self, samples: int) -> int:
        return samples // self.hop + 1

    def _silence(self, layout: Layout) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class SoundPreprocessing(Preprocessing):
    """Its rule has all its settings."""

    patch_size: int = 1
    merge_size: int = 1
    image_mean: tuple[float, ...] = (0, 0, 0)
    image_std: tuple[float, ...] = (1, 1, 1)
    resample: Resample = "nearest"

    def settings(self) -> dict[str, Any]:
        return self.sizing.settings()


def _compute_spectra(samples: Tensor, fft_size: int, hop: int) -> Tensor:
    """Return the magnitudes of every whole frame under a periodic Hann window: [frames, frequencies]."""
    frames = samples.unfold(0, fft_size, hop) * torch.hann_window(
        fft_size, dtype=samples.dtype, device=samples.device
    )
    magnitudes: Tensor = torch.fft.rfft(frames).abs()
    return magnitudes


@cache
def _slaney_filters(bins: int, fft_size: int, rate: int) -> Tensor:
    """Triangles of equal area, on a scale that is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    return (_triangles(edges, fft_size, rate) * torch.from_numpy(2 / (edges[2:] - edges[:-2]))).float()


@cache
def _htk_filters(bins: int, fft_size: int, rate: int) -> Tensor:
    """Triangles that peak at 1."""
    return _triangles(700 * np.expm1(np.linspace(0, np.log1p(rate / 1400), bins + 2)), fft_size, rate).float()


def _triangles(edges: np.typing.NDArray[np.float64], fft_size: int, rate: int) -> Tensor:
    hertz = np.linspace(0, rate / 2, fft_size // 2 + 1)
    filters = [np.interp(hertz, edges[first : first + 3], (0, 1, 0)) for first in range(len(edges) - 2)]
    return torch.from_numpy(np.stack(filters, axis=1))

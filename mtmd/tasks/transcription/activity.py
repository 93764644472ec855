"""Voice activity detection. Whisper hallucinates words for silence, and for a steady noise or hum."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

_BAND_COUNT = 8
_SMOOTHING_FRAMES = 11
_STEADY_FRAMES = 301
_MIN_LEVEL = -8  # in bels, as the mel frames are
_MIN_RISE = 0.7


def detect_voice_activity(log_mel: Tensor) -> Tensor:
    """Return for each mel frame whether one of its bands rises above that band's noise floor."""
    inner = log_mel[torch.arange(len(log_mel)).clamp(2, len(log_mel) - 3)]  # a cut through a hum is a click
    bands = _smooth(inner.clamp(min=_MIN_LEVEL).unflatten(1, (_BAND_COUNT, -1)).mean(2), _SMOOTHING_FRAMES)
    floor = torch.maximum(bands.quantile(0.1, dim=0), _compute_steady_level(bands))
    return (bands - floor > _MIN_RISE).any(1)


def find_pause(log_mel: Tensor, start: int, end: int) -> int:
    """Return the last frame from `start` to `end` that is nearly the quietest, where a cut splits no word."""
    loudness = _smooth(torch.pow(10, log_mel).sum(1, keepdim=True), 3 * _SMOOTHING_FRAMES)[start:end]
    return start + int((loudness <= 2 * loudness.min() + 1e-5 * loudness.max()).nonzero()[-1, 0])


def _compute_steady_level(bands: Tensor) -> Tensor:
    """Return the level that each band holds for seconds, since a noise may start or stop within a window."""
    running_max = partial(
        functional.max_pool1d, kernel_size=_STEADY_FRAMES, stride=1, padding=_STEADY_FRAMES // 2
    )
    steady: Tensor = running_max(-running_max(-bands.T)).T
    return steady


def _smooth(x: Tensor, width: int) -> Tensor:
    return functional.avg_pool1d(functional.pad(x.T, (width // 2,) * 2, "replicate"), width, 1).T

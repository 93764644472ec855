"""Telling an embedding of this model, in any file form or tuned, from one of another with the same width."""

import re

import numpy as np
from torch import Tensor

_BITS = 256
_MOST_DIFFERENT = 77  # unrelated weights differ in 128 bits, give or take 8


def sketch(weights: Tensor) -> str:
    """Return bits, in hexadecimal, of which quantisation and fine-tuning change only a few."""
    sums = np.array([part.sum() for part in np.array_split(weights.float().numpy().ravel(), _BITS)])
    return np.packbits(sums > np.median(sums)).tobytes().hex()


def checked_lineage(stored: object) -> str | None:
    return stored if isinstance(stored, str) and re.fullmatch(f"[0-9a-f]{{{_BITS // 4}}}", stored) else None


def are_related(model: str, lineage: str | None, other_model: str, other_lineage: str) -> bool:
    """Compare two sketches. An old embedding has none, and then only two names on the hub can differ."""
    if lineage:
        return (int(lineage, 16) ^ int(other_lineage, 16)).bit_count() <= _MOST_DIFFERENT
    if "/" not in model or "/" not in other_model:
        return True
    one, other = (re.split("[/:]", name.lower())[1] for name in (model, other_model))
    return one in other or other in one

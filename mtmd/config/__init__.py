"""Internal: everything that tells one vision model from another, as data."""

from mtmd.config.config import Config, FrameSampler, Preprocessing, ProjectorConfig, ResizeStrategy
from mtmd.config.tower import MOST_BLOCKS, Mode, Stem, TowerConfig

__all__ = [
    "MOST_BLOCKS",
    "Config",
    "FrameSampler",
    "Mode",
    "Preprocessing",
    "ProjectorConfig",
    "ResizeStrategy",
    "Stem",
    "TowerConfig",
]

"""GLM-4.6V and GLM-OCR: GLM-4V's tower, with different frame sampling and timestamp labels."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.media.timeline import Timeline
from mtmd.models.families import glm4v
from mtmd.models.families.family import OcrConfig, get_gguf_name
from mtmd.models.families.settings_table import SettingsTable
from mtmd.tasks.markdown.sanitizer import sanitize_markdown

_MAX_DURATION_SECONDS = 2400
_OCR = OcrConfig("Text Recognition:", 1584, sanitize_markdown)


class FramePairSampler(glm4v.FramePairSampler):
    """Unless the caller passes a frame rate, longer videos are sampled at lower rates."""

    fps = 0.0
    most_frames = 640

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        fps = fps or (6 if timeline.duration <= 30 else 2 if timeline.duration <= 300 else 1)
        count = max(1, min(int(min(timeline.duration, _MAX_DURATION_SECONDS) * fps + 1e-6), max_frames))
        if count > len(timeline) or int(timeline.duration) * fps > count:
            return timeline.spread(count)
        indices = timeline.first_from(np.arange(max(1, int(timeline.duration) * fps)) / fps)
        return indices if len(indices) == count else timeline.spread(count, last=indices[-1])


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    """GLM-4.6V is published under GLM-4V's model type, with a different image processor."""
    processor = str(checkpoint.settings.get("preprocessor.image_processor_type", default=""))
    names = processor.lower() + get_gguf_name(checkpoint)
    return glm4v.is_ocr(checkpoint) or bool(re.search(r"4\.?6v", names))


FAMILY = replace(
    glm4v.FAMILY,
    name="glm46v",
    model_types=("glm46v", "glm_ocr"),
    detectors={"glm4v": matches_checkpoint},
    settings=SettingsTable(glm4v.SETTINGS, video=FramePairSampler),
    prompt=partial(glm4v.build_prompt, format_time="{:.1f} seconds".format),
    ocr=lambda config, _: _OCR if config.tower.block(0).qk_norm else None,
)

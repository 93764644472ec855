"""Choosing and sizing a video's frames under a token budget for the whole clip."""

import math
from dataclasses import replace

from mtmd.config import Config, FrameSampler
from mtmd.input_warnings import warn_about_input
from mtmd.media.timeline import Clip
from mtmd.media.video import FrameList, Video
from mtmd.preprocess.budget import Budget
from mtmd.types import Layout, VideoFrames


def plan_clip(
    config: Config, rule: FrameSampler, video: Video, clip: Clip, budget: Budget
) -> tuple[list[int], Layout]:
    """Return the frames to use, and their layout.

    A tight budget shrinks the frames to the model's least size first, and then drops some of a file's.
    """
    depth, timeline, fps = config.preprocessing.frames_per_patch, clip.timeline, video.fps or rule.fps

    def planned(indexes: list[int]) -> tuple[int, Layout]:
        steps = math.ceil(len(indexes) / depth)
        min_tokens = budget.min_tokens and -(-budget.min_tokens // steps)
        return steps, rule.plan_step(config, clip.size, steps * depth, min_tokens)

    is_chosen = isinstance(clip, FrameList)
    usual = indexes = (
        list(range(len(timeline))) if is_chosen else rule.choose(timeline, fps, rule.most_frames)
    )
    steps, step = planned(usual)
    if not is_chosen and budget.max_tokens and steps * step.tokens > budget.max_tokens:
        least_tokens = min(step.tokens, config.preprocessing.sizing.least_tokens(config))
        indexes = rule.choose(
            timeline, fps, min(rule.most_frames, max(1, budget.max_tokens // least_tokens) * depth)
        )
        steps, step = planned(indexes)
    step = budget.limit(config, step, steps, f"a clip of {len(indexes)} frames")
    if len(indexes) < len(usual):
        left = f"{len(indexes)} of its {len(usual)} frames"
        warn_about_input(video.name, f"a budget of {budget.max_tokens} tokens leaves {left}")

    shown = indexes + indexes[-1:] * (steps * depth - len(indexes))
    frames = VideoFrames(
        **vars(replace(step.main, grid=step.grid._replace(frames=steps))),
        timestamps=tuple(round(second, 6) for second in timeline.times[shown].tolist()),
        duration=timeline.duration,
        time_step=rule.time_step(depth * timeline.duration / len(indexes)),
    )
    return indexes, step.of(frames)

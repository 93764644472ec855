"""SmolVLM2: SmolVLM's tower, with a prompt that states the video's duration and each frame's timestamp."""

from dataclasses import replace
from datetime import timedelta

from mtmd.models.families import smolvlm
from mtmd.models.families.family import format_timestamp, get_gguf_name
from mtmd.types import Layout, VideoFrames

_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def spell_number(count: int) -> str:
    if count < 20:
        return _UNITS[count]
    if count < 100:
        return _TENS[count // 10 - 2] + (f"-{_UNITS[count % 10]}" if count % 10 else "")
    if count < 1000:
        hundreds, remainder = divmod(count, 100)
        return f"{_UNITS[hundreds]} hundred" + (f" and {spell_number(remainder)}" if remainder else "")
    return str(count)  # far more frames than its context holds


def build_prompt(layout: Layout) -> list[str | int]:
    if not isinstance(video := layout.main, VideoFrames):
        return smolvlm.build_prompt(layout)
    count, duration = spell_number(video.grid.frames), timedelta(seconds=int(video.duration))
    # The model was trained on exactly these words.
    parts: list[str | int] = [
        f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
    ]
    for timestamp in video.timestamps:
        parts += [f"\nFrame from {format_timestamp(timestamp)}:", *smolvlm.build_untiled_prompt(video)]
    return [*parts, "\n\n"]


FAMILY = replace(
    smolvlm.FAMILY,
    name="smolvlm2",
    model_types=("smolvlm",),
    detectors={"smolvlm": lambda checkpoint: "smolvlm2" in get_gguf_name(checkpoint)},
    prompt=build_prompt,
    video_as_images=False,
)

"""A prompt and its media, in any accepted form, as one plain conversation."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from mtmd.config import Config
from mtmd.embedding import Embedding
from mtmd.errors import PromptError
from mtmd.media.audio import Audio
from mtmd.media.source import as_data_url
from mtmd.media.video import Video
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.patches import Patches

MARKER = "<__media__>"
Prompt = str | Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MEDIA_TYPES = ("image", "image_url", "video", "video_url")
_SOUND_TYPES = ("audio", "audio_url", "input_audio")
_LOW_DETAIL_TOKENS = 256
_REASONING_ALIASES = "thinking", "reasoning"  # in transformers' order of precedence
_FOR_PICTURES, _FOR_VIDEOS = ("min_pixels", "max_pixels"), ("fps",)
# qwen-vl-utils and transformers read these. Each would change what the model sees.
_NOT_OFFERED = (
    *("total_pixels", "resized_height", "resized_width", "size", "do_resize", "min_tokens", "max_tokens"),
    *("nframes", "num_frames", "min_frames", "max_frames", "sample_fps", "raw_fps", "do_sample_frames"),
    *("video_start", "video_end", "start_time", "end_time"),
)


@dataclass(frozen=True)
class PartOptions:
    """What a part says about its own picture or video, beside where to find it."""

    is_low_detail: bool = False
    fps: float | None = None
    min_pixels: float | None = None
    max_pixels: float | None = None

    @classmethod
    def of(cls, keys: Mapping[str, Any], *, is_video: bool) -> "PartOptions":
        """Keys that do not bear on the pixels, such as `cache_control`, are passed over."""
        known = (*_FOR_PICTURES, *_FOR_VIDEOS, *_NOT_OFFERED)
        given = {name: keys[name] for name in known if keys.get(name) is not None}
        offered, kind = (_FOR_VIDEOS, "video") if is_video else (_FOR_PICTURES, "picture")
        for name, value in given.items():
            if name not in offered:
                raise PromptError(
                    f"a {kind}'s part cannot set {name}, only {' and '.join(offered)}; "
                    "image_max_tokens limits its size"
                )
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < keys[name] < 1e18:
                raise PromptError(f"a part's {name} must be a positive number, not {value!r:.40}")
        return cls(keys.get("detail") == "low", **{name: float(value) for name, value in given.items()})

    def applied_to(self, budget: Budget, config: Config, steps: int = 1) -> Budget:
        """A part can lower the call's maximum, and not raise it. Its pixels are for each step."""
        least = steps * math.ceil(self.min_pixels / config.unit**2) if self.min_pixels else budget.min_tokens
        most = steps * max(1, int(self.max_pixels // config.unit**2)) if self.max_pixels else None
        low = max(_LOW_DETAIL_TOKENS, config.preprocessing.sizing.least_tokens(config))
        return Budget(least, budget.max_tokens).capped(most, low if self.is_low_detail else None)


class Verbatim(str):
    """Text in which a marker is only text."""


@dataclass(eq=False)
class Slot:
    """A place for media. One that a marker made is empty until it gets an item of `media`."""

    media: Any = None
    options: PartOptions | None = None


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | Slot]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Its `name`, and an assistant's `tool_calls` and `reasoning_content` or a result's `tool_call_id`."""


def slots_of(messages: Sequence[Message]) -> list[Slot]:
    return [part for message in messages for part in message.parts if isinstance(part, Slot)]


def conversation(prompt: Prompt, media: Any) -> list[Message]:
    """Return messages whose slots are all filled."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise PromptError("a prompt is a string, or a list of at least one message")
    messages = [_message(entry, number) for number, entry in enumerate(prompt, 1)]
    items = list(media) if isinstance(media, list | tuple) else [] if media is None else [media]
    empty = [slot for slot in slots_of(messages) if slot.media is None]
    if items and not empty:
        users = [message for message in messages if message.role == "user"]
        if not users:
            raise PromptError("there is media, but no user message to put it in")
        users[-1].parts[:0] = empty = [Slot() for _ in items]
    if len(empty) != len(items):
        raise PromptError(f"the prompt has {len(empty)} {MARKER} markers for {len(items)} media")
    for slot, item in zip(empty, items, strict=True):
        slot.media = item
    return messages


def _message(entry: object, number: int) -> Message:
    if not isinstance(entry, Mapping) or str(entry.get("role")) not in _ROLES:
        raise PromptError(f"message {number} needs a role, one of {', '.join(_ROLES)}")
    content, fields, refusal = entry.get("content"), _fields(entry, number), entry.get("refusal")
    if content is None and entry["role"] == "assistant" and (fields or refusal):
        content = ""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        raise PromptError(f"message {number} needs content: a string or a list of parts")
    parts: list[str | Slot] = []
    for given in [*content, {"type": "refusal", "refusal": refusal}] if refusal else content:
        for part in _parts(given, number):
            # Joined, so that two parts cannot spell a special token between them.
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
    return Message(_ROLES[entry["role"]], parts, fields)


def _fields(entry: Mapping[str, Any], number: int) -> dict[str, Any]:
    if entry["role"] == "tool":
        return {key: str(entry[key]) for key in ("tool_call_id", "name") if entry.get(key)}
    try:
        calls = [_call(call) for call in entry.get("tool_calls") or ()]
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = "a function with a name, and with a JSON object as its arguments"
        raise PromptError(f"each tool call of message {number} needs {cause}") from error
    if not isinstance(reasoning := get_reasoning(entry), str | None):
        raise PromptError(f"the reasoning_content of message {number} must be a string")
    fields = {"tool_calls": calls, "reasoning_content": reasoning, "name": str(entry.get("name") or "")}
    return {key: value for key, value in fields.items() if value}


def get_reasoning(message: Mapping[str, Any]) -> object:
    """Return `reasoning_content`, or else the string under one of its aliases."""
    if message.get("reasoning_content") is not None:
        return message["reasoning_content"]
    return next((message[key] for key in _REASONING_ALIASES if isinstance(message.get(key), str)), None)


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's form has the arguments as text, and templates want them parsed."""
    arguments = call["function"].get("arguments") or {}
    arguments = {**(json.loads(arguments) if isinstance(arguments, str) else arguments)}
    function = {"name": str(call["function"]["name"]), "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _parts(part: object, number: int) -> list[str | Slot]:
    kind = str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "refusal", *_MEDIA_TYPES, *_SOUND_TYPES):
        raise PromptError(
            f"message {number} has a part of type {kind!r:.40}; use text, image_url, video_url or input_audio"
        )
    if kind in _MEDIA_TYPES:
        return [_slot(part, kind)]
    if kind in _SOUND_TYPES:
        return [_sound_slot(part, kind)]
    text = part.get(kind)
    if not isinstance(text, str):
        raise PromptError(f"message {number} has a {kind} part with no text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"message {number} is not valid Unicode at character {error.start}") from error
    first, *rest = [str(text)] if isinstance(text, Verbatim) or kind == "refusal" else text.split(MARKER)
    return [first, *(piece for following in rest for piece in (Slot(), following))]


def _slot(part: Mapping[str, Any], kind: str) -> Slot:
    media: Any = next((part[key] for key in (kind, "url", "path") if key in part), None)
    link = media if isinstance(media, Mapping) else {"url": media}
    media, options = link.get("url"), PartOptions.of({**part, **link}, is_video=kind.startswith("video"))
    if media is None or kind.startswith("image") or isinstance(media, Video | Patches | Embedding):
        if isinstance(media, Embedding | Patches) and (options.min_pixels or options.max_pixels):
            raise PromptError("min_pixels and max_pixels cannot resize what has already been cut into tokens")
        if options.fps:
            raise PromptError(
                "a part's fps is for a file or frames in that part; give it to mtmd.Video instead"
            )
        return Slot(media, options)
    return Slot(Video(media, fps=options.fps), options)


def _sound_slot(part: Mapping[str, Any], kind: str) -> Slot:
    media: Any = next((part[key] for key in (kind, "audio_url", "url", "path") if key in part), None)
    if isinstance(media, Mapping):
        media = as_data_url(str(media["data"])) if "data" in media else media.get("url")
    return Slot(media if isinstance(media, Audio | Patches | Embedding | None) else Audio(media))

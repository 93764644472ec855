"""What becomes of sound in a chat: the tower hears it, a speech model writes it down, or the reply warns."""

import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from cachetools import LRUCache

from mtmd.chat.history import joined
from mtmd.chat.messages import Message, Slot
from mtmd.errors import Hint, PromptError
from mtmd.input_warnings import InputWarning, collect_input_warnings, warn_about_input
from mtmd.media.audio import Audio, digest_of_sound
from mtmd.media.video import Video, has_sound, sound_of, with_sound
from mtmd.tasks.transcription.transcriber import Transcriber, iter_transcription_steps
from mtmd.tasks.transcription.transcript import Transcript

_KEPT_LETTERS = 2**24
_WAY_OUT = Hint("to give it the speech as text, use {}", "speech_model", "openai/whisper-base")


class Heard(NamedTuple):
    media: Any
    """What is left for the tower, if anything."""
    speech: str = ""
    losses: tuple[InputWarning, ...] = ()


class Hearing:
    """It keeps recent transcripts, since a conversation sends its media in every turn."""

    def __init__(self, *, tower_hears: bool, transcriber: Transcriber | None) -> None:
        self._tower_hears, self.transcriber = tower_hears, transcriber
        self._recent = LRUCache[str, Heard](_KEPT_LETTERS, getsizeof=lambda each: len(each.speech))
        self._lock = threading.Lock()

    @property
    def takes_sound(self) -> bool:
        return self._tower_hears or self.transcriber is not None

    def steps(self, media: Any) -> Generator[object, None, Heard]:
        """Yield after each window of speech."""
        is_video = isinstance(media, Video)
        if not (
            isinstance(media, Audio)
            or (is_video and (has_sound(media) if media.sound is None else media.sound))
        ):
            return Heard(media)
        if self._tower_hears:
            return Heard(with_sound(media, True) if is_video else media)
        if self.transcriber:
            said = yield from self._said(self.transcriber, sound_of(media) if is_video else media)
            speech = f"\nWhat is said in the {'video' if is_video else 'recording'}:\n{said.speech}\n"
            named = tuple(loss._replace(name=media.name) for loss in said.losses)  # not as another caller did
            return Heard(with_sound(media, False) if is_video else None, speech, named)
        if not is_video or media.sound:
            raise PromptError(f"{media.name}: this model cannot hear", _WAY_OUT)
        with collect_input_warnings() as losses:
            warn_about_input(
                media.name, "this model cannot hear, so the video's sound goes unheard", _WAY_OUT
            )
        return Heard(media, losses=tuple(losses))

    def _said(self, transcriber: Transcriber, audio: Audio) -> Generator[object, None, Heard]:
        digest = digest_of_sound(audio)
        with self._lock:
            said = self._recent.get(digest)
        if said is None:
            losses = yield from iter_transcription_steps(
                transcriber, audio, None, "", transcript := Transcript()
            )
            lines = (
                f"[{str(timedelta(seconds=int(each.start))).removeprefix('0:')}] {each.text}"
                for each in transcript
            )
            said = Heard(None, "\n".join(lines) or "Nothing.", losses)
            with self._lock:
                self._recent[digest] = said
        return said


def with_speech(messages: Sequence[Message], heard: Iterator[Heard]) -> list[Message]:
    """Put in each slot's place what became of its media."""

    def parts(part: str | Slot) -> list[str | Slot]:
        if isinstance(part, str):
            return [part]
        media, speech, _ = next(heard)
        return [*[Slot(media, part.options)] * (media is not None), *[speech] * bool(speech)]

    return [replace(message, parts=joined(map(parts, message.parts), gap="")) for message in messages]

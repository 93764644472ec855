"""`mtmd.load_transcriber`: Whisper over a recording of any length, a window at a time."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from mtmd.checkpoint.formats.location import Location, prefix_errors
from mtmd.checkpoint.loading.lazy_model import CheckpointModel
from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import CheckpointError, PromptError
from mtmd.files import StrPath, short_name
from mtmd.generation.backends.whisper import WhisperBackend
from mtmd.input_warnings import InputWarning, collect_input_warnings
from mtmd.media.audio import Audio, samples_of
from mtmd.media.soundtrack import Samples
from mtmd.media.source import Source
from mtmd.media.video import Video, sound_of
from mtmd.models.text.whisper_decoder import load_decoder
from mtmd.options import takes
from mtmd.preprocess.patches import with_geometry
from mtmd.preprocess.sound import WhisperMel
from mtmd.progress import progress_bar
from mtmd.tasks.transcription.activity import detect_voice_activity, find_pause
from mtmd.tasks.transcription.decoding import WindowDecoder
from mtmd.tasks.transcription.tokenizer import WhisperTokenizer
from mtmd.tasks.transcription.transcript import Segment, Transcript
from mtmd.types import Layout, Size, Sound

DEFAULT_TRANSCRIBER = "openai/whisper-base"

WINDOWS_PER_BATCH = 4

# Times are counted in mel frames.
FRAMES_PER_SECOND = 100
HOP_LENGTH = WhisperMel.hop
WINDOW_FRAMES = WhisperMel.window_spectra
MIN_WINDOW_FRAMES = 2400  # unless the recording ends
MARGIN_FRAMES = 30
MIN_SPEECH_FRAMES = 8


class _Window(NamedTuple):
    start: int
    samples: Samples
    is_speech: Tensor
    """For each mel frame."""


@dataclass(frozen=True)
class SpeechLoader(Loader):
    model: StrPath | None = None

    def open(self) -> CheckpointModel:
        """Reject another kind of model, from its settings."""
        location = self.resolve_location(DEFAULT_TRANSCRIBER if self.model is None else self.model)
        if not is_whisper(location):
            raise CheckpointError(f"{location.name} cannot transcribe; that takes a Whisper in safetensors")
        return self.open_model(location, full_shards=True)


def is_whisper(location: Location) -> bool:
    with prefix_errors(location.name):
        return not location.is_gguf and location.open_tower().settings.values.get("model_type") == "whisper"


@takes(SpeechLoader)
def load_transcriber(loader: SpeechLoader) -> "Transcriber":
    """Load a Whisper. The other options are those of `load`.

    Args:
        model: A safetensors folder or a hub name. None is whisper-base.
    """
    return Transcriber(loader)


class Transcriber:
    """Turns speech into timed text. `mtmd.load_transcriber` makes one; threads may share it."""

    def __init__(self, loader: SpeechLoader) -> None:
        kernels, model = loader.prepare_kernels(), loader.open()
        self.name, self._progress = short_name(model.name), loader.progress
        self._encoder = model.build_runner(kernels, loader.progress)
        self._features = cast(WhisperMel, model.config.preprocessing.sizing)
        with prefix_errors(model.name):
            self._tokenizer = WhisperTokenizer(cast(Any, model.location).repository)
            decoder = load_decoder(model.checkpoint, model.config, kernels)
        backend = WhisperBackend(decoder, WINDOWS_PER_BATCH, WINDOW_FRAMES // 2)
        self._decoder = WindowDecoder(backend, self._tokenizer)

    def transcribe(
        self, media: Audio | Video | Source, *, language: str | None = None, prompt: str = ""
    ) -> Transcript:
        """Return the segments of a recording or of a video, each with `start`, `end` and `text`.

        Args:
            language: A code such as "en". None takes that of the first words.
            prompt: Names and terms, spelled as they should be.
        """
        for _ in self._start_steps(media, language, prompt, transcript := Transcript()):
            pass
        return transcript

    def stream(
        self, media: Audio | Video | Source, *, language: str | None = None, prompt: str = ""
    ) -> Iterator[Segment]:
        """Like `transcribe`, segment by segment."""
        return (
            segment
            for step in self._start_steps(media, language, prompt, Transcript())
            for segment in step or ()
        )

    def _start_steps(
        self, media: Any, language: object, prompt: str, transcript: Transcript
    ) -> Iterator[list[Segment] | None]:
        """Validate the arguments now, and return the lazy steps."""
        if not isinstance(media, Audio):
            media = sound_of(media) if isinstance(media, Video) else Audio(media)
        if not isinstance(prompt, str):
            raise PromptError(f"the prompt must be a string, not {prompt!r:.40}")
        transcript.language = self._tokenizer.parse_language(language)
        return self._iter_steps(media, prompt.encode(errors="replace").decode(), transcript)

    def _iter_steps(
        self, audio: Audio, prompt: str, transcript: Transcript
    ) -> Iterator[list[Segment] | None]:
        """Fill in `transcript`, and yield the segments that each step adds. A first pass detects damage.

        No step's work depends on the duration of `audio`, so a server can run other requests between steps.
        """
        sample_count = 0
        for samples in samples_of(audio, WhisperMel.rate):
            sample_count += len(samples)
            yield None
        transcript.duration = sample_count / WhisperMel.rate
        windows = self._iter_windows(audio)
        with progress_bar("listening", transcript.duration * FRAMES_PER_SECOND, self._progress) as bar:
            # Until the first words, windows go alone: those words come sooner, and decide the language.
            while batch := (yield from _take_windows(windows, WINDOWS_PER_BATCH if transcript else 1)):
                results = yield from _interleave(
                    [self._transcribe_window(w, prompt, transcript) for w in batch]
                )
                transcript += (segments := [segment for result in results for segment in result])
                bar.update(batch[-1].start + len(batch[-1].is_speech) - bar.n)
                yield segments

    def _iter_windows(self, audio: Audio) -> Iterator[_Window | None]:
        """End each window in a pause. Yield None for each span of silence that is skipped."""
        chunks, buffer, start = samples_of(audio, WhisperMel.rate), np.empty(0, np.float32), 0
        while True:
            while len(buffer) <= WINDOW_FRAMES * HOP_LENGTH and (chunk := next(chunks, None)) is not None:
                buffer = np.concatenate([buffer, chunk])
            is_last = len(buffer) <= WINDOW_FRAMES * HOP_LENGTH
            if (length := min(WINDOW_FRAMES, len(buffer) // HOP_LENGTH)) < MIN_SPEECH_FRAMES:
                return
            log_mel = self._compute_log_mel(buffer[: length * HOP_LENGTH])[:length]
            if (is_speech := detect_voice_activity(log_mel)).sum() < MIN_SPEECH_FRAMES:
                end = length if is_last else length - FRAMES_PER_SECOND
                yield None
            elif (speech_start := int(is_speech.nonzero()[0])) > FRAMES_PER_SECOND:
                end = speech_start - MARGIN_FRAMES
                yield None
            else:
                end = length if is_last else find_pause(log_mel, MIN_WINDOW_FRAMES, length - MARGIN_FRAMES)
                yield _Window(start, buffer[: end * HOP_LENGTH], is_speech[:end])
            buffer, start = buffer[end * HOP_LENGTH :], start + end

    def _transcribe_window(
        self, window: _Window, prompt: str, transcript: Transcript
    ) -> Generator[None, None, list[Segment]]:
        start, samples, is_speech = window
        log_mel, end = self._compute_log_mel(samples), len(is_speech)
        decoding = self._decoder.decode_window(self._encode_window(log_mel), transcript.language, prompt)
        token_ids, language = yield from decoding
        spans = [(min(a, end), min(b, end), text) for a, b, text in self._split_at_timestamps(token_ids, end)]
        spoken = [
            (a, b, text)
            for a, b, text in spans
            if any(map(str.isalnum, text)) and is_speech[max(0, a - MARGIN_FRAMES) : b + MARGIN_FRAMES].any()
        ]
        transcript.language = language if spoken else transcript.language
        stop, later_segments = spans[-1][1] if spans else 0, []
        # Whisper may stop before the speech does. It then continues from the pause at which it stopped.
        if stop > FRAMES_PER_SECOND and is_speech[stop + MARGIN_FRAMES :].sum() > MARGIN_FRAMES:
            end = find_pause(log_mel, stop - MARGIN_FRAMES, stop + MARGIN_FRAMES)
            remainder = _Window(start + end, samples[end * HOP_LENGTH :], is_speech[end:])
            later_segments = yield from self._transcribe_window(remainder, prompt, transcript)
        return [
            Segment((start + a) / FRAMES_PER_SECOND, (start + min(b, max(a, end))) / FRAMES_PER_SECOND, text)
            for a, b, text in spoken
        ] + later_segments

    def _split_at_timestamps(self, token_ids: list[int], end: int) -> list[tuple[int, int, str]]:
        """Return (start, end, text). Text that no timestamp closes is truncated, and counts only if alone."""
        spans, start, text_ids = list[tuple[int, int, list[int]]](), 0, list[int]()
        for token_id in token_ids:
            if (frame := 2 * (token_id - self._tokenizer.first_timestamp)) < 0:
                text_ids.append(token_id)
            else:
                spans += [(start, frame, text_ids)] if text_ids else []
                start, text_ids = frame, []
        spans = spans or [(start, end, text_ids)] * bool(text_ids)
        return [(a, b, self._tokenizer.decode_text(ids)) for a, b, ids in spans]

    def _compute_log_mel(self, samples: Samples) -> Tensor:
        padded = np.pad(samples, (0, WINDOW_FRAMES * HOP_LENGTH - len(samples)))
        return self._features.log_mel(torch.from_numpy(np.pad(padded, WhisperMel.fft_size // 2, "reflect")))[
            :-1
        ]

    def _encode_window(self, log_mel: Tensor) -> Tensor:
        config, token_count = self._encoder.config, WINDOW_FRAMES // 2
        layout = Layout(
            config.family, Size(1, 1), (Sound.of(1, WINDOW_FRAMES, token_count, token_count, 30),)
        )
        return self._encoder(
            [with_geometry(WhisperMel.scaled(log_mel, float(log_mel.max())), layout, config)]
        )


def _take_windows(windows: Iterator[_Window | None], count: int) -> Generator[None, None, list[_Window]]:
    """Return the next `count` windows that contain speech, and yield after each span of silence."""
    batch = list[_Window]()
    for window in windows:
        if window is None:
            yield None
        elif len(batch := [*batch, window]) == count:
            break
    return batch


def _interleave[T](tasks: list[Generator[None, None, T]]) -> Generator[None, None, list[T]]:
    """Advance the tasks in turn, and yield after each round."""
    results: dict[object, T] = {}
    while running := [task for task in tasks if task not in results]:
        for task in running:
            try:
                next(task)
            except StopIteration as end:
                results[task] = end.value
        yield None
    return [results[task] for task in tasks]


def iter_transcription_steps(
    transcriber: Transcriber, media: Audio | Video, language: str | None, prompt: str, transcript: Transcript
) -> Generator[object, None, tuple[InputWarning, ...]]:
    """Internal: fill in a transcript step by step, so that a server can do other work between."""
    steps = transcriber._start_steps(media, language, prompt, transcript)
    input_warnings: list[InputWarning] = []
    while True:
        with (
            collect_input_warnings() as step_warnings
        ):  # per step, since other work runs on this thread between steps
            is_finished = next(steps, False) is False
        input_warnings += step_warnings
        if is_finished:
            return tuple(dict.fromkeys(input_warnings))
        yield None

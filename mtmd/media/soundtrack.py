"""A file's sound, through PyAV."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mtmd.errors import MediaError
from mtmd.extras import require
from mtmd.input_warnings import warn_about_input
from mtmd.interruption import raise_if_cancelled
from mtmd.media.failures import damaged, decoding, explaining, unsupported
from mtmd.media.packets import container_kind, packets, stated_seconds
from mtmd.media.sniff import sniff
from mtmd.media.sound_sizes import is_joined_mp3, refuse_if_cut
from mtmd.media.source import Source, name_of, open_source

Samples = NDArray[np.float32]

MOST_HOURS = 24
# A playlist would make FFmpeg open other files and addresses.
_FORMATS = "wav,w64,flac,mp3,aac,aiff,caf,amr,mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"
_CONTAINED = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_STATE_THEIR_LENGTH = "mov", "matroska", "flac"
_LEAST_GAP, _SLACK = 0.1, 0.5  # seconds


def decoded(source: Source, name: str, rate: int) -> Iterator[Samples]:
    """Yield the usual sound track. Silence fills a late start or a gap, so that its times are the file's."""
    with open_source(source) as file:
        if sniff(file, "") not in ("audio", "video"):
            raise MediaError("not sound in a known format (WAV, FLAC, MP3, M4A, Ogg, Opus, or a video's)")
        refuse_if_cut(file)
        with _container(file) as container:
            stream = _usual_track(container, name)
            kind = container_kind(container)
            check_length(stated := stated_seconds(stream))
            start, count, missing = (container.start_time or 0) / 1e6, 0, 0
            for frame in _at_rate(_frames(container, stream), rate):
                gap = round((frame.time - start) * rate) - count if frame.time and kind != "flac" else 0
                gap *= gap > _LEAST_GAP * rate
                missing += gap
                check_length((count := count + gap + frame.samples) / rate)
                yield from (np.zeros(min(rate, left), np.float32) for left in range(gap, 0, -rate))
                yield _one_channel(frame)
            if not count:
                raise damaged("sound", "it has no samples")
            if count / rate < stated - _SLACK and _states_its_length(container, file):
                raise damaged("sound", f"it ends after {count / rate:.1f} of {stated:.1f} seconds")
            if missing > _SLACK * rate and not container.streams.video:
                warn_about_input(name, f"{missing / rate:.1f} seconds are missing, and are taken as silence")


def downmixed(channels: Samples) -> Samples:
    """Return their mean. Where a miswired pair cancels, the first stands for both."""
    mean: Samples = channels.mean(0)
    first: Samples = channels[0]
    return first.copy() if len(channels) == 2 and 100 * (mean @ mean) < first @ first else mean


def resampled(pieces: Iterable[Samples], old_rate: int, rate: int) -> Iterator[Samples]:
    av = require("av", extra="video", purpose=f"sound at another rate than {rate}", error=MediaError)

    def framed(samples: Samples) -> Any:
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = old_rate
        return frame

    return map(_one_channel, _at_rate(map(framed, pieces), rate))


def tracks_of(source: Source) -> set[str]:
    """Return which of "audio" and "video" a container has. Whoever reads a damaged one says so."""
    with suppress(MediaError), explaining(name_of(source)), open_source(source) as file:
        if sniff(file, "") in ("audio", "video"):
            with _container(file) as container:
                import av

                cover = av.stream.Disposition.attached_pic
                return {stream.type for stream in container.streams if not stream.disposition & cover}
    return set()


def is_sound_alone(source: Source) -> bool:
    return tracks_of(source) & {"audio", "video"} == {"audio"}


def check_length(seconds: float) -> None:
    if seconds > 3600 * MOST_HOURS:
        raise MediaError(f"the sound is longer than the limit of {MOST_HOURS} hours; cut it into parts")


@contextmanager
def _container(file: IO[bytes]) -> Iterator[Any]:
    av = require("av", extra="video", purpose="a sound file", error=MediaError)
    with (
        decoding("sound", av.FFmpegError),
        av.open(file, "r", container_options=_CONTAINED) as container,
    ):
        yield container


def _usual_track(container: Any, name: str) -> Any:
    import av

    if not (tracks := [track for track in container.streams.audio if track.codec_context]):
        if container.streams.audio:
            raise unsupported("the sound's codec", "convert it to FLAC")
        raise MediaError("the file has no sound track")
    usual = max(tracks, key=lambda track: bool(track.disposition & av.stream.Disposition.default))
    if len(tracks) > 1:
        warn_about_input(
            name, f"only number {tracks.index(usual) + 1} of its {len(tracks)} sound tracks is heard"
        )
    return usual


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    import av

    failure = None
    for packet in packets(container, stream):
        raise_if_cancelled()
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            if failure:
                raise
            failure = error
            continue
        if failure and frames and container_kind(container) != "mp3":
            raise failure
        # One bad packet is passed over at the end, where tags lie, or between MP3 files that were joined.
        failure = None if frames else failure
        yield from frames


def _at_rate(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """A broadcast may change its rate or its channels on the way, which one resampler cannot follow."""
    import av

    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)


def _one_channel(frame: Any) -> Samples:
    """FFmpeg's own downmix weighs the channels, and is louder."""
    count = frame.samples * frame.layout.nb_channels
    if not np.isfinite(samples := np.frombuffer(frame.planes[0], np.float32, count)).all():
        raise damaged("sound", "a sample is not a number")
    return downmixed(samples.reshape(frame.samples, -1).T)


def _states_its_length(container: Any, file: IO[bytes]) -> bool:
    """An MP3 file does in the header that gives its encoder's delay. Without one, FFmpeg guesses."""
    if (kind := container_kind(container)) == "mp3":
        return bool(container.streams.audio[0].start_time) and not is_joined_mp3(file)
    return kind in _STATE_THEIR_LENGTH

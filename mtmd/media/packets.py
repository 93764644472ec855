"""A video's packets: when its frames are shown and whether all are there, with nothing decoded."""

import io
import re
from array import array
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from mtmd.errors import MediaError
from mtmd.media.timeline import Timeline

_JOINABLE = ("mpeg", "mpegts")  # files of these may simply be put end to end
_STATE_A_TRACKS_LENGTH = ("mov", "matroska", "avi")  # others give the sound's too, or a guess
_LONGEST_PAUSE = 10  # seconds; FFmpeg too takes a longer one for a new clock
_SEAM_PACKETS, _MOST_B_FRAMES = 3, 16
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def container_kind(container: Any) -> str:
    return str(container.format.name.partition(",")[0])


def packets(container: Any, stream: Any) -> Iterator[Any]:
    """Return a track's packets, on one clock even where the file's starts again."""
    stored: Iterator[Any] = container.demux(stream)
    if container_kind(container) not in _JOINABLE:
        return stored
    pause = _LONGEST_PAUSE / stream.time_base
    return _on_one_clock(_without_stray_times(stored, pause), pause)


def _without_stray_times(stored: Iterator[Any], pause: float) -> Iterator[Any]:
    """FFmpeg guesses a part's last time from the next part's clock. That frame follows its B-frames."""
    held: list[Any] = []
    for packet in stored:
        is_timed = packet.pts is not None and packet.dts is not None
        is_b_frame = is_timed and packet.pts == packet.dts and not packet.is_keyframe
        if 0 < len(held) <= _MOST_B_FRAMES and is_b_frame:
            held.append(packet)
            continue
        if held:  # the empty packet that ends every track gets here too
            if packet.is_keyframe and packet.dts == held[0].pts:
                held[0].pts = held[-1].dts + (held[-1].duration or 1)
            yield from held
            held = []
        if is_timed and not 0 <= packet.pts - packet.dts <= pause + _MOST_B_FRAMES * (packet.duration or 0):
            held = [packet]
        else:
            yield packet


def _on_one_clock(stored: Iterator[Any], pause: float) -> Iterator[Any]:
    shift, step, previous, end = 0, 0, None, -(2**63)
    for packet in stored:
        if packet.dts is not None:
            shown = packet.dts if packet.pts is None else packet.pts
            if previous is not None:
                gap = packet.dts - previous
                if gap < 0 or (packet.is_keyframe and (gap == 0 or 0 < step < gap - pause)):
                    shift = end - shown
                else:
                    step = gap
            previous, end = packet.dts, max(end, shown + shift + (packet.duration or step or 1))
            packet.dts += shift
        if packet.pts is not None:
            packet.pts += shift
        yield packet


def index_frames(container: Any, stream: Any) -> tuple[Any, Any, int]:
    """Return the sorted stamps of all frames and of key frames, and how long the last is shown."""
    stamps, keys, last = array("q"), array("q"), (-(2**63), 0)
    kind, since_fault = container_kind(container), 0
    for packet in packets(container, stream):
        # Where two transport streams meet, the count of packets jumps just before a key frame.
        if packet.is_corrupt or since_fault:
            since_fault = 0 if packet.is_keyframe and since_fault else since_fault + 1
        if since_fault > (_SEAM_PACKETS if kind == "mpegts" else 0):
            break
        stamp = packet.dts if packet.pts is None or kind == "avi" else packet.pts
        if packet.size and stamp is not None and not packet.is_discard:
            stamps.append(stamp)
            last = max(last, (stamp, packet.duration or 0))
            if packet.is_keyframe:
                keys.append(stamp)
    if since_fault:
        raise MediaError("the video is truncated or damaged")
    if not stamps:
        raise MediaError("the video has no frames")
    return np.unique(stamps), np.unique(keys), last[1]


def refuse_cut_asf(file: IO[bytes]) -> None:
    """FFmpeg forgets the length that an ASF file states as soon as the file is much too short for it."""
    properties = file.read(65536).partition(_ASF_PROPERTIES)[2]
    size = file.seek(0, io.SEEK_END)
    is_broadcast = int.from_bytes(properties[72:73]) & 1  # which states no sizes
    packet_count, packet_size = (int.from_bytes(properties[a:b], "little") for a, b in ((40, 48), (76, 80)))
    if not is_broadcast and size < packet_count * packet_size:
        raise MediaError(f"the video is truncated: it has {size:,} of {packet_count * packet_size:,} bytes")


def stated_seconds(stream: Any) -> float:
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(float, tag.groups())  # Matroska's, which counts from 0
        return 3600 * hours + 60 * minutes + seconds - float((stream.start_time or 0) * stream.time_base)
    return float(stream.duration * stream.time_base) if stream.duration else 0.0


def refuse_if_cut_off(container: Any, stream: Any, timeline: Timeline) -> None:
    if container_kind(container) not in _STATE_A_TRACKS_LENGTH:
        return
    stated = stated_seconds(stream)
    slack = max(0.5, 2 * float(np.diff(timeline.times).max(initial=0)))
    if timeline.duration < stated - slack:
        raise MediaError(
            f"the video is truncated: it ends after {timeline.duration:.1f} of {stated:.1f} seconds"
        )

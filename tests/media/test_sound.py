"""Files and arrays as one channel of samples."""

import io
import wave

import numpy as np
import pytest
import torch

import mtmd
from mtmd.media.audio import samples_of
from tests.support import CAT, GOLDEN, needs, noise, relative_error
from tests.tools.media import write_ogg_with_a_hole, write_sound

pytestmark = needs("av")


def tone(rate, seconds=2, hertz=440):
    return (np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate) / 4).astype(np.float32)


def heard(source, **options):
    return np.concatenate(list(samples_of(mtmd.Audio(source, **options), 16000, 7001)))


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels", "error"),
    [
        ("a.wav", "pcm_s16le", 44100, 2, 1e-3),
        ("a.wav", "pcm_f32le", 8000, 1, 1e-3),
        ("a.wav", "pcm_s24le", 96000, 6, 1e-3),
        ("a.flac", None, 22050, 2, 1e-3),
        ("a.aiff", None, 16000, 1, 1e-3),
        ("a.mp3", "libmp3lame", 44100, 2, 0.06),
        ("a.m4a", "aac", 48000, 1, 0.06),
        ("a.ogg", "flac", 32000, 1, 1e-3),
        ("a.opus", "libopus", 48000, 2, 0.06),
        ("a.webm", "libopus", 48000, 1, 0.06),
    ],
)
def test_a_file_gives_the_mean_of_its_channels(tmp_path, name, codec, rate, channels, error):
    bit_rate = 96_000 if codec == "libmp3lame" else None  # PyAV 19's LAME fails on this input at 128 kbit/s
    path = write_sound(tmp_path / name, [tone(rate)] * channels, rate, codec, bit_rate=bit_rate)
    samples = heard(path.read_bytes())
    assert 32000 <= len(samples) < 32400
    assert relative_error(samples[1000:31000], tone(16000)[1000:31000]) < error


def test_samples_of_any_type_and_order_of_axes():
    both = np.stack([tone(16000), tone(16000, hertz=300)])
    for given in (
        both,
        both.T,
        torch.from_numpy(both).double(),
        (both * 32768).astype(np.int16),
        (both * 32768).astype(">i2"),
        both.tolist(),
    ):
        assert relative_error(heard(given, rate=16000), both.mean(0)) < 1e-3
    assert relative_error(heard((both[0] * 128 + 128.5).astype(np.uint8), rate=16000), both[0]) < 0.02
    assert relative_error(heard(tone(44100, 20), rate=44100)[99:-99], tone(16000, 20)[99:-99]) < 1e-3


def test_sound_that_starts_late_keeps_its_place_in_the_video(tmp_path):
    path = write_sound(tmp_path / "a.mkv", tone(16000), codec="flac", frames=[noise(64, 48)] * 10, delay=3)
    assert relative_error(heard(path), np.concatenate([np.zeros(48000), tone(16000)])) < 1e-3


def test_channels_that_cancel_are_still_heard(tmp_path):
    pair = np.stack([tone(16000), -tone(16000)])
    for samples in (heard(pair, rate=16000), heard(write_sound(tmp_path / "a.wav", pair))):
        assert relative_error(samples, pair[0]) < 1e-3


def test_the_default_track_is_heard_and_the_others_are_told_of(tmp_path):
    import av

    with av.open(str(path := tmp_path / "a.mka"), "w") as container:
        tracks = [container.add_stream("flac", rate=16000, layout="mono") for _ in range(2)]
        tracks[1].disposition = av.stream.Disposition.default.value
        for track, hertz in zip(tracks, (300, 440), strict=True):
            frame = av.AudioFrame.from_ndarray(tone(16000, hertz=hertz)[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux([*track.encode(frame), *track.encode()])
    with pytest.warns(UserWarning, match="a.mka: only number 2 of its 2 sound tracks"):
        assert relative_error(heard(path), tone(16000)) < 1e-3


def test_what_follows_a_hole_keeps_its_time(tmp_path):
    whole = np.random.RandomState(0).randn(160000) / 9
    with pytest.warns(UserWarning, match="seconds are missing"):
        samples = heard(write_ogg_with_a_hole(tmp_path / "a.ogg", whole))
    assert (len(samples), relative_error(samples[-16000:], whole[-16000:]) < 1e-3) == (len(whole), True)


def test_joined_mp3_files_and_a_wav_from_a_pipe_are_whole(tmp_path):
    part = write_sound(tmp_path / "a.mp3", tone(44100), 44100, "libmp3lame").read_bytes()
    small = write_sound(tmp_path / "b.mp3", tone(44100), 44100, "libmp3lame", bit_rate=32000).read_bytes()
    assert min(len(heard(part + part)), len(heard(small + part))) >= 64000
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, 16000, 0, "NONE", ""))
        wav.writeframes(bytes(2000))
    streamed = file.getvalue()
    assert len(heard(streamed[:4] + b"\xff" * 4 + streamed[8:40] + b"\xff" * 4 + streamed[44:])) == 1000


def test_a_hole_shows_in_an_mp3_with_a_long_tag_at_its_end(tmp_path):
    path = write_sound(tmp_path / "a.mp3", tone(44100, 20), 44100, "libmp3lame")
    content = bytearray(path.read_bytes() + bytes(2000))
    assert len(heard(bytes(content))) >= 320000
    content[50000:80000] = bytes(30000)
    with pytest.raises(mtmd.MediaError, match="it ends after"):
        heard(content)


def test_a_cut_shows_in_a_wav_of_nearly_two_gibibytes(tmp_path):
    content = bytearray(write_sound(tmp_path / "a.wav", tone(16000)).read_bytes())
    content[4:8] = (0x7FF00000).to_bytes(4, "little")
    with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
        heard(content)


@pytest.mark.parametrize("name", ["wav", "rf64", "w64", "aiff", "caf", "flac", "mp3", "m4a", "opus", "webm"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, name):
    path, options = (
        (tmp_path / "a.wav", {"rf64": "always"}) if name == "rf64" else (tmp_path / f"a.{name}", {})
    )
    content = write_sound(
        path, np.random.RandomState(0).randn(240000) / 9, 48000, options=options
    ).read_bytes()
    assert len(heard(content)) >= 80000
    with pytest.raises(mtmd.MediaError, match="truncated or damaged"):
        heard(content[: len(content) // 2])


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("nothing.wav", {}, "nothing.wav: no such file"),
        (b"", {}, "bytes: the file is empty"),
        (CAT, {}, "cat.png: not sound in a known format"),
        (b"#EXTM3U\n#EXTINF:1,\nother.mp3\n", {}, "not sound in a known format"),
        (GOLDEN / "cat-rocket.mp4", {}, "no sound track"),
        (CAT, {"rate": 8000}, "states its own rate"),
        (np.zeros(9), {}, "need their rate"),
        (np.zeros((2, 2, 2)), {"rate": 8000}, "channels, samples"),
        (np.array([0, np.nan]), {"rate": 8000}, "reach nan"),
        (np.array([0, 30000.0]), {"rate": 8000}, "from -1 to 1"),
        (np.array([0, 3]), {"rate": 8000}, "not int64"),
        (noise(2, 2), {}, "is not sound"),
    ],
)
def test_what_is_no_sound_is_refused(source, options, cause):
    with pytest.raises(mtmd.MediaError, match=cause):
        heard(source, **options)


def test_the_limit_on_length_is_read_from_the_header(tmp_path):
    content = bytearray(write_sound(tmp_path / "a.flac", tone(8000), 8000).read_bytes())
    content[22:26] = (8000 * 3600 * 25).to_bytes(4)
    with pytest.raises(mtmd.MediaError, match="limit of 24 hours"):
        heard(content)


def test_sound_given_as_a_picture_or_to_a_model_that_only_sees(tmp_path, encoder):
    path = write_sound(tmp_path / "a.wav", tone(16000))
    for media, cause in ((path, "give it as mtmd.Audio"), (mtmd.Audio(path), "no tower for sound")):
        with pytest.raises(mtmd.MediaError, match=cause):
            encoder.encode(media)

"""Transcripts by the real whisper-tiny, of speech that a text-to-speech model made."""

import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import mtmd
from mtmd.media.audio import samples_of
from mtmd.tasks.transcription.activity import detect_voice_activity
from mtmd.tasks.transcription.transcript import Segment, format_transcript
from tests.support import CAT, SPEECH, WHISPER, needs, noise
from tests.tools.media import write_sound

pytestmark = [needs("av"), pytest.mark.hub]
RATE = 16000


@pytest.fixture(scope="module")
def speech():
    return np.concatenate(list(samples_of(mtmd.Audio(SPEECH), RATE)))


def test_the_segments_are_transformers(speech):
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    speech = speech[: len(speech) // 160 * 160]
    with torch.no_grad():
        [theirs] = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(
            **processor(speech, sampling_rate=RATE, return_tensors="pt"),
            return_timestamps=True,
            return_segments=True,
        )["segments"]
    ours = mtmd.load_transcriber(WHISPER, precision="float32").transcribe(mtmd.Audio(speech, rate=RATE))
    assert [each.text for each in ours] == [
        processor.decode(each["tokens"], skip_special_tokens=True).strip() for each in theirs
    ]
    assert [each.start for each in ours] == pytest.approx([float(each["start"]) for each in theirs])
    assert (ours.language, "delayed by fog" in ours.text) == ("en", True)


@pytest.mark.slow
def test_a_long_recording_loses_no_words_and_keeps_its_times(transcriber, speech):
    gaps = np.random.RandomState(0).uniform(0, 3, 14)
    gaps[6] = 47
    pieces = [np.pad(speech, (0, int(RATE * gap))) for gap in gaps]
    found = transcriber.transcribe(mtmd.Audio(np.concatenate(pieces), rate=RATE))
    heard = found.text.replace("by fall", "by fog")  # a word that is misheard is not lost
    words = re.findall(r"ships|came|week|delayed|fog|still|anchor", heard)
    assert words == ["ships", "came", "week", "delayed", "fog", "still", "anchor"] * len(gaps)
    for start in np.cumsum([0, *map(len, pieces[:-1])]) / RATE:
        assert any(each.start < start + 1.2 < each.end and "ships" in each.text for each in found)
    assert all(a.start <= a.end <= b.start for a, b in pairwise(found))


def test_silence_noise_and_a_hum_give_no_words_and_speech_in_them_does(transcriber, speech):
    hiss = np.random.RandomState(0).randn(70 * RATE).astype(np.float32)
    rumble, hum = np.convolve(hiss, np.ones(60) / 60, "same"), np.sin(np.arange(len(hiss)) * 0.02)
    for background in (0 * hiss, hiss / 100, rumble / 20, hum / 10):
        assert transcriber.transcribe(mtmd.Audio(background, rate=RATE)) == []
        mixed = background + np.pad(speech, (40 * RATE, 30 * RATE - len(speech)))
        found = transcriber.transcribe(mtmd.Audio(mixed, rate=RATE))
        assert ("ships" in found.text, found[0].start > 39, found[-1].end < 49) == (True, True, True)
    assert "ships" in transcriber.transcribe(mtmd.Audio(speech / 300, rate=RATE)).text


def test_a_noise_that_starts_and_stops_is_no_speech():
    rule, hiss = (
        mtmd.load(WHISPER).config.preprocessing.sizing,
        np.random.RandomState(0).randn(20 * RATE) / 90,
    )
    samples = torch.from_numpy(np.pad(hiss, 5 * RATE)).float()
    assert not detect_voice_activity(rule.log_mel(samples)).any()


@pytest.mark.slow
def test_words_that_are_really_repeated_are_not_lost(transcriber, speech):
    """Whisper itself may count a few too many."""
    once = np.pad(speech[:RATE], (0, RATE * 3 // 2))
    assert transcriber.transcribe(mtmd.Audio(np.tile(once, 10), rate=RATE)).text.lower().count("ship") >= 10


def test_a_language_and_a_prompt(transcriber):
    assert (
        transcriber.transcribe(SPEECH, language="EN-us", prompt="<|en|> The harbour.").text.count("harbour")
        == 1
    )
    with pytest.raises(mtmd.PromptError, match="language must be one of af, am"):
        transcriber.stream(SPEECH, language="Klingon")


def test_other_models_are_refused(tiny_folder):
    with pytest.raises(mtmd.CheckpointError, match="takes a Whisper"):
        mtmd.load_transcriber(tiny_folder)
    with pytest.raises(mtmd.CheckpointError, match="give it as speech_model="):
        mtmd.load_chat(WHISPER)


def test_subtitles_keep_words_as_words():
    segments = [Segment(59.9996, 3601.5, "a <b> & c --> d")]
    assert (
        "".join(format_transcript(segments, "vtt"))
        == "WEBVTT\n\n00:01:00.000 --> 01:00:01.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )
    assert (
        "".join(format_transcript(segments, "srt"))
        == "1\n00:01:00,000 --> 01:00:01,500\na <\u2060b> & c --\u2060> d\n\n"
    )


def test_the_command_writes_resumes_and_keeps_edits(shell, speech, tmp_path, monkeypatch):
    def run(*arguments):
        return shell("mtmd", "transcribe", *arguments, "-m", WHISPER)

    monkeypatch.chdir(tmp_path)
    Path("talks/old").mkdir(parents=True)
    shutil.copy(SPEECH, "talks/a.opus")
    shutil.copy(CAT, "talks")
    write_sound("talks/old/a.mp4", speech, codec="aac", frames=[noise(64, 64)] * 14)
    Path("talks/bad.mp3").write_bytes(b"ID3\4\0" + bytes(99))
    assert re.match(r"\[00:00:00.000 --> 00:00:0\d\.\d+\] .* ships", run("talks/a.opus")[1])
    code, _, err = run("talks", "-o", "out/", "--format", "vtt")
    assert (
        code,
        "bad.mp3: the sound is" in err,
        "2 stored, 0 unchanged, 1 skipped, 1 of other kinds" in err,
    ) == (1, True, True)
    assert all("ships" in Path(f"out/{name}.vtt").read_text() for name in ("a", "old/a"))
    Path("out/a.vtt").unlink()
    assert "1 stored, 1 unchanged" in run("talks", "-o", "out/", "--format", "vtt")[2]

    assert run("talks/a.opus", "-o", "a.srt")[0] == run("talks/old/a.mp4", "-o", "a.srt")[0] == 0
    assert "1 stored" in run("talks/a.opus", "-o", "a.srt", "-l", "en")[2]
    Path("a.srt").write_text("mine")
    assert "not replaced" in run("talks/old/a.mp4", "-o", "a.srt", "-l", "en")[2]
    assert Path("a.srt").read_text() == "mine"
    assert run("talks", "-o", "all.srt")[0] == run("talks/a.opus", "-o", "a.docx")[0] == 2

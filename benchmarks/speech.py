"""The real whisper-base, on speech that a text-to-speech model makes of a known text."""

import importlib.util
import os
import re
import wave
from functools import partial
from pathlib import Path

import numpy as np
import torch

import mtmd
from benchmarks.harness import mean_cosine
from benchmarks.search import timed
from mtmd.media.audio import samples_of

WHISPER, TEXT = "openai/whisper-base", Path(__file__).with_name("harbour.txt").read_text()
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
INSTALL = "pip install faster-whisper piper-tts"


def spoken(text, path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, voice.config.sample_rate, 0, "NONE", ""))
        for sentence in voice.synthesize(text, SynthesisConfig(length_scale=1.2)):
            file.writeframes(sentence.audio_int16_bytes + bytes(2 * (voice.config.sample_rate * 9 // 10)))
    return path


def recording(bench):
    if not all(map(importlib.util.find_spec, ("faster_whisper", "piper"))):
        raise SystemExit(f"this needs: {INSTALL}")
    if not (path := bench.folder / "harbour.wav").exists():
        spoken(TEXT, bench.folder / "harbour.draft").rename(path)
    return path


def faster_whisper(bench, kind):
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    if not (folder := bench.folder / "whisper-ct2").exists():
        TransformersConverter(WHISPER, copy_files=["tokenizer.json"]).convert(str(folder))
    return WhisperModel(str(folder), "cpu", compute_type=kind, cpu_threads=bench.threads)


def word_error_rate(heard):
    """Case, punctuation, the spelling of numbers and that of harbour and its kind do not count."""

    def words(text):
        for theirs, ours in {
            "5": "five",
            "4": "four",
            "30": "thirty",
            "11": "eleven",
            "20": "twenty",
        }.items():
            text = re.sub(rf"\b{theirs}\b", ours, text)
        return re.findall(r"[a-z0-9']+", re.sub(r"(harb|col)our", r"\1or", text.lower()))

    said, heard = words(TEXT), words(heard)
    costs = list(range(len(heard) + 1))
    for number, word in enumerate(said, 1):
        above, costs = costs, [number]
        for at, other in enumerate(heard):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return 100 * costs[-1] / len(said)


@torch.no_grad()
def speech_encoder(bench):
    """Whisper's encoder on 30 seconds, against transformers and CTranslate2."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    samples = next(samples_of(mtmd.Audio(recording(bench)), 16000, 30 * 16000))
    spectra = WhisperFeatureExtractor.from_pretrained(WHISPER)(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    theirs = partial(WhisperModel.from_pretrained(WHISPER).encoder, spectra.input_features)
    contenders = {
        "CTranslate2, float32": partial(
            faster_whisper(bench, "float32").encode, spectra.input_features[0].numpy()
        ),
        "transformers, float32": theirs,
    }
    for precision in ("auto", "int8"):
        encoder = mtmd.load(WHISPER, precision=precision, threads=bench.threads, progress=False)
        run = partial(encoder.encode, encoder.preprocess(mtmd.Audio(samples, rate=16000)))
        contenders[f"mtmd, {encoder.precision}"] = run
        print(f"{encoder.precision}: mean cosine to transformers {mean_cosine(run(), theirs()[0][0]):.6f}")
    rounds = [{name: {"seconds": timed(run)} for name, run in contenders.items()} for _ in range(8)][1:]
    bench.table("whisper-base's encoder, 30 seconds", rounds, accuracy=False)


def transcript(bench):
    """Five minutes of speech: greedy, with timestamps, and with no earlier text as the prompt."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    path, texts = recording(bench), {}
    samples = np.concatenate(list(samples_of(mtmd.Audio(path), 16000)))

    def theirs(model):
        segments, _ = model.transcribe(
            str(path), language="en", beam_size=1, condition_on_previous_text=False
        )
        return " ".join(segment.text for segment in segments)

    contenders = {
        f"faster-whisper, {kind}": partial(theirs, faster_whisper(bench, kind))
        for kind in ("float32", "int8")
    }
    for precision in ("auto", "int8"):
        model = mtmd.load_transcriber(WHISPER, precision=precision, threads=bench.threads, progress=False)
        contenders[f"mtmd, {precision}"] = lambda model=model: model.transcribe(path, language="en").text

    def seconds(name):
        return {"seconds": timed(lambda: texts.update({name: contenders[name]()}))}

    rounds = [{name: seconds(name) for name in contenders} for _ in range(bench.rounds)]
    bench.table(f"{len(samples) / 16000:.0f} seconds of speech, loading aside", rounds, accuracy=False)
    processor = WhisperProcessor.from_pretrained(WHISPER)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
    tokens = WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(
        **processor(samples, sampling_rate=16000, **whole), language="en", return_timestamps=True
    )
    texts["transformers"] = processor.decode(tokens[0], skip_special_tokens=True)
    for name, text in texts.items():
        (bench.folder / f"{name}.txt").write_text(text)
        print(f"{name}: a word error rate of {word_error_rate(text):.1f}%")


def long_sound(bench):
    """The memory of mtmd transcribe for 20 minutes and for an hour, of which a sixth is speech."""
    with wave.open(str(recording(bench))) as file:
        about, minute = file.getparams(), file.readframes(50 * file.getframerate())
    for minutes in (20, 60):
        with wave.open(str(path := bench.folder / f"{minutes}-minutes.wav"), "wb") as file:
            file.setparams(about)
            for _ in range(minutes // 5):
                file.writeframes(minute + bytes(5 * len(minute)))
        path.with_suffix(".srt").unlink(missing_ok=True)
        _, seconds, peak = bench.mtmd("transcribe", path, "-o", path.with_suffix(".srt"), "-q")
        print(f"{minutes} minutes take {seconds:.0f} s and {peak:.0f} MB.")


SUITES = speech_encoder, transcript, long_sound

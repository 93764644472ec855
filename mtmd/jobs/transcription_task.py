"""The transcription job. Subtitle formats cannot hold a checksum, so a hidden journal identifies outputs."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_hexdigest

from mtmd.errors import Error, caught
from mtmd.formats import TRANSCRIPTS_FORMAT
from mtmd.jobs.journal.inputs import FileVersion, JobInput
from mtmd.jobs.journal.state import Entry
from mtmd.jobs.output_files import Destination, OutputFileStore
from mtmd.jobs.runner import Job
from mtmd.media.audio import Audio
from mtmd.output import Kind, explained_writing, write_whole
from mtmd.tasks.transcription.transcriber import SpeechLoader, Transcriber
from mtmd.tasks.transcription.transcript import format_transcript


@dataclass(frozen=True, kw_only=True)
class TranscriptionTask:
    """The speech model, its options and the output format."""

    loader: SpeechLoader
    format: str
    language: str | None
    prompt: str
    timestamps: bool

    @cached_property
    def fingerprint(self) -> str:
        weights = self.loader.open().compute_fingerprint(self.loader.progress)
        parts = [weights, self.format, self.language, self.prompt, self.timestamps]
        return xxh3_64_hexdigest(json.dumps(parts).encode())

    def with_absolute_paths(self) -> Self:
        return self

    def iter_text(self, media: Any) -> Iterator[str]:
        segments = self._model.stream(media, language=self.language, prompt=self.prompt)
        return format_transcript(segments, self.format, timestamps=self.timestamps)

    def iter_results(self, media_items: Iterable[Any]) -> Iterator[bytes | Error]:
        self._model.stream(Audio([0.0], rate=16000), language=self.language)  # raises for an invalid language
        return caught(lambda media: "".join(self.iter_text(media)).encode(), media_items)

    @cached_property
    def _model(self) -> Transcriber:
        return Transcriber(self.loader)


class _Transcript(NamedTuple):
    output: str
    output_digest: str
    fingerprint: str

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        return cls(entry["output"], entry["output_digest"], entry["mtmd"]["fingerprint"])


class TranscriptStore(OutputFileStore[_Transcript, bytes]):
    """A line records a transcript file's input, its task's fingerprint and its digest."""

    stored_format = TRANSCRIPTS_FORMAT
    damaged_line_message = "is not a line of mtmd transcribe; delete it"

    def __init__(self, journal: Path, destination: Destination, job: Job, task: TranscriptionTask) -> None:
        self._task = task
        self._sources = defaultdict[str, dict[str, tuple[str, FileVersion]]](dict)
        """For each output, and each digest that it has had: the input file and its version."""
        self._latest_digests: dict[str, str] = {}
        """For each output, the digest in its last line, which is the text that an edit was made to."""
        self._copied_texts: dict[str, bytes] = {}
        super().__init__(journal, destination, job)

    def add_result(self, item: JobInput, result: bytes) -> None:
        header = {**TRANSCRIPTS_FORMAT.to_header(), "fingerprint": self._task.fingerprint}
        output = {"output": self.get_output(item), "output_digest": xxh3_64_hexdigest(result), "mtmd": header}
        self._write_transcript(self.describe_input(item) | output, result)
        self.stored_count += 1

    def get_output_kind(self, output: str) -> Kind:
        digests = self._sources[output]
        return Kind(
            "as mtmd transcribe left it", lambda path: xxh3_64_hexdigest(path.read_bytes()) in digests
        )

    def is_final(self, summary: _Transcript) -> bool:
        """Return whether the output has this line's text or an edit of it, for the same fingerprint."""
        path = self.resolve_output(summary.output)
        if summary.fingerprint != self._task.fingerprint or not path.is_file():
            return False
        digest = xxh3_64_hexdigest(path.read_bytes())
        is_edited = digest not in self._sources[summary.output]
        return summary.output_digest == (self._latest_digests[summary.output] if is_edited else digest)

    def relink_entry(self, entry: Entry, item: JobInput) -> Entry:
        """Also read the text to copy. Writes come later, because two inputs may have swapped names."""
        relinked = super().relink_entry(entry, item)
        if relinked["output"] != entry["output"]:
            self._copied_texts[relinked["output"]] = self.resolve_output(entry["output"]).read_bytes()
        return relinked

    def store_relinked(self, entries: Sequence[Entry], renamed_files: Collection[str]) -> None:
        in_place = (entry for entry in entries if entry["output"] not in self._copied_texts)
        self.append_entries(entry for entry in in_place if self.is_final(_Transcript.from_entry(entry)))
        copies = [e for e in entries if e["output"] in self._copied_texts and self.is_writable(e["output"])]
        copied_digests = {entry["output_digest"] for entry in copies}
        for entry in copies:
            self._write_transcript(entry, self._copied_texts.pop(entry["output"]), copied_digests)

    def _write_transcript(self, entry: Entry, text: bytes, copied_digests: Collection[str] = ()) -> None:
        """Write `text`. The old text is backed up if its recording is gone and it is not being copied."""
        path = self.resolve_output(output := entry["output"])
        with explained_writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            digest = xxh3_64_hexdigest(path.read_bytes()) if path.is_file() else ""
            if digest in self._sources[output] and digest not in (*copied_digests, entry["output_digest"]):
                file, version = self._sources[output][digest]
                is_same_input = version.has_same_content(FileVersion.from_entry(entry))
                if not (is_same_input or version.matches_file(self.get_path(file) or file)):
                    path.rename(self._reserve_backup(output))
        self.append_entries([entry])
        with write_whole(path, self.get_output_kind(output)) as temporary:
            temporary.write_bytes(text)

    def _parse_line(self, line: bytes) -> Entry:
        entry = super()._parse_line(line)
        if TRANSCRIPTS_FORMAT.check_version(entry["mtmd"]["version"], source=self.journal.path) == 1:
            entry["output_digest"] = entry.pop("digest")
        return entry

    def _summarize_entry(self, entry: Entry) -> _Transcript:
        output = self._validate_output(entry)
        if output.lower().endswith(self._destination.suffix):
            self._outputs[entry["file"]] = output
        self._sources[output][entry["output_digest"]] = entry["file"], FileVersion.from_entry(entry)
        self._latest_digests[output] = entry["output_digest"]
        return _Transcript.from_entry(entry)


def run_transcription_job(job: Job, task: TranscriptionTask, output: Path, *, is_directory: bool) -> None:
    """Write the transcripts that `output` lacks."""
    destination = Destination(output, is_directory, f".{task.format}")
    with destination.lock_journal(TRANSCRIPTS_FORMAT, "transcribe") as journal:
        store = TranscriptStore(journal, destination, job, task)
        job.run(task, store.select_writable(job.find_pending(store)), store)

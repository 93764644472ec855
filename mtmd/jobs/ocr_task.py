"""The OCR job. Its journal has one line per page, from which Markdown files are rendered."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from mtmd.chat.loading import chat_of
from mtmd.errors import Error
from mtmd.formats import PAGES_FORMAT
from mtmd.jobs.chat_task import ChatTask
from mtmd.jobs.journal.file_tracking import is_missing
from mtmd.jobs.journal.inputs import JobInput
from mtmd.jobs.journal.state import Entry, JobStore
from mtmd.jobs.output_files import Destination, OutputFileStore
from mtmd.jobs.runner import Job
from mtmd.jobs.task import PendingItem
from mtmd.media.audio import Audio
from mtmd.media.video import Video
from mtmd.output import Kind, explained_writing, write_whole
from mtmd.tasks.markdown.elements import format_comment
from mtmd.tasks.ocr.ocr import Ocr, OcrLoader, OcrPage

_HASHED_OPTIONS = "upright", "image_min_tokens", "image_max_tokens", "overrides", "to_srgb", "chat_template"
# After rewriting a file, wait this many times as long, so that a long file is not rewritten for every page.
_REWRITE_BACKOFF = 20


@dataclass(frozen=True, kw_only=True)
class OcrTask(ChatTask):
    """The OCR model and its options."""

    loader: OcrLoader

    def create_header(self) -> dict[str, str]:
        settings = json.dumps({name: getattr(self.loader, name) for name in _HASHED_OPTIONS}, sort_keys=True)
        return super().create_header() | {"settings": xxhash.xxh3_64_hexdigest(settings.encode())}

    def iter_results(self, media_items: Any) -> Iterator[OcrPage]:
        return Ocr(chat_of(self.loader), self.loader).read(media_items)


def _render_page(name: str, markdown: str) -> str:
    return "".join(f"{part}\n\n" for part in (format_comment(Path(name).name), markdown) if part)


def _render_checksum(body: bytes) -> bytes:
    """Return a Markdown file's last line, by which an edit is detected."""
    return format_comment(f"mtmd ocr 1 {xxhash.xxh3_64_hexdigest(body)}").encode() + b"\n"


def _has_valid_checksum(path: Path) -> bool:
    content, length = path.read_bytes(), len(_render_checksum(b""))
    return content[-length:] == _render_checksum(content[:-length])


MARKDOWN = Kind("as a run of mtmd ocr left it", _has_valid_checksum)
_FOREIGN_MARKDOWN = replace(MARKDOWN, name="from a run with this output", is_ours=lambda _: False)


class OcrResultStore(OutputFileStore[bool, OcrPage]):
    """A record's summary is whether its page was read. A page that failed is not done."""

    stored_format = PAGES_FORMAT
    damaged_line_message = "is not a page of mtmd ocr; delete that line"
    failed_count = 0

    def __init__(self, journal: Path, destination: Destination, job: Job, header: Mapping[str, str]) -> None:
        self._header = {**PAGES_FORMAT.to_header(), **header}
        self._page_names: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """By output, and then by input file."""
        self._first_lines: dict[str | None, int] = {}
        """The line on which each file and each digest first appears."""
        self._relinked_contents: set[tuple[str, str]] = set()
        """Pairs of an output and a digest, or the input's name if its line has no digest."""
        self._next_rewrite_time = 0.0
        super().__init__(journal, destination, job)

    def add_result(self, item: JobInput, result: OcrPage) -> None:
        output = self.get_output(item)
        entry = asdict(result) | self.describe_input(item) | {"output": output, "mtmd": self._header}
        self.append_entries([entry])
        self.stored_count += 1
        self.failed_count += result.finish_reason != "stop"
        if (start := time.monotonic()) >= self._next_rewrite_time:
            self._write_output(output)
            self._next_rewrite_time = start + _REWRITE_BACKOFF * (time.monotonic() - start)

    def write_outputs(self, files: Iterable[str]) -> None:
        for output in dict.fromkeys(self._outputs[file] for file in files if file in self._outputs):
            self._write_output(output)

    def get_output_kind(self, output: str) -> Kind:
        return MARKDOWN if output in self._page_names else _FOREIGN_MARKDOWN

    def is_final(self, summary: bool) -> bool:
        return summary

    def relink_entry(self, entry: Entry, item: JobInput) -> Entry:
        relinked = super().relink_entry(entry, item)
        self._relinked_contents.add((relinked["output"], entry.get("digest") or entry["file"]))
        return relinked

    def store_relinked(self, entries: Sequence[Entry], renamed_files: Collection[str]) -> None:
        """Also retire a document that has left its path, which would otherwise appear twice in one output."""
        relinked_files = {entry["file"] for entry in entries}
        superseded = [
            self._create_tombstone(file)
            for file, version in self.versions.items()
            if (self._outputs.get(file), version.digest or file) in self._relinked_contents
            and file not in relinked_files
            and is_missing(self.get_path(file) or ".")
        ]
        self.append_entries([*entries, *superseded])

    def preserve_results(self, files: Collection[str]) -> None:
        """Render their pages into a backup. The files then have no pages until their new content is read."""
        files_by_output = defaultdict[str, list[str]](list)
        for file in files:
            files_by_output[self._outputs[file]].append(file)
        for output, output_files in files_by_output.items():
            if self.is_writable(output):
                self._write_pages(self._reserve_backup(output), output, output_files)
                self.append_entries(map(self._create_tombstone, output_files))

    def _write_output(self, output: str) -> None:
        def get_position(file: str) -> int:
            digest = self.versions[file].digest or file
            return min(self._first_lines[file], self._first_lines[digest])

        if output not in self._rejected_outputs:
            with self._reporting_errors(output):
                files = sorted(self._page_names[output], key=get_position)
                self._write_pages(self.resolve_output(output), output, files)

    def _write_pages(self, path: Path, output: str, files: Iterable[str]) -> None:
        """Render the pages of `files` to `path`, unless it has these pages already, edited or not."""
        names_by_file = self._page_names[output]
        names = (name for file in files for name in sorted(names_by_file[file], key=lambda n: (len(n), n)))
        if not (records := self.get_records(names)):
            return
        pages = (_render_page(entry["name"], entry["markdown"]) for entry in self.read_entries(records))
        body = "".join(pages).encode(errors="backslashreplace")
        with explained_writing(path):
            if path.is_file() and _render_checksum(body).strip() in path.read_bytes():
                return
            path.parent.mkdir(parents=True, exist_ok=True)
        with write_whole(path, MARKDOWN) as temporary:
            temporary.write_bytes(body + _render_checksum(body))

    def _create_tombstone(self, file: str) -> Entry:
        return {"name": file, "file": file, "size": 0, "mtime_ns": 0, "output": None, "mtmd": self._header}

    def _summarize_entry(self, entry: Entry) -> bool | None:
        header = entry["mtmd"]
        PAGES_FORMAT.check_version(header["version"], source=self.journal.path)
        for key, label in (("fingerprint", f"model, {header['model']}"), ("settings", "choice of flags")):
            if header[key] != self._header[key]:
                path = self._destination.path
                raise Error(f"{path} was made with another {label}; use the same, or another output")
        if entry["output"] is None:
            return None
        self._outputs[entry["file"]] = output = self._validate_output(entry)
        self._page_names[output][entry["file"]].add(entry["name"])
        for identifier in (entry["file"], entry.get("digest")):
            self._first_lines.setdefault(identifier, self.line_count)
        return bool(entry["finish_reason"] == "stop")


class PrintedPageStore(JobStore[None, OcrPage]):
    """Passes each page's Markdown to `callback`, and stores nothing."""

    failed_count = 0

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback
        super().__init__(Path(os.devnull))

    def add_result(self, item: JobInput, result: OcrPage) -> None:
        self._callback(_render_page(item.name, result.markdown))
        self.stored_count += 1
        self.failed_count += result.finish_reason != "stop"

    def _summarize_entry(self, entry: Entry) -> None:
        return None


def print_pages(job: Job, task: OcrTask, callback: Callable[[str], None]) -> int:
    """Pass each page's Markdown to `callback`, and return the number of failed pages."""
    store = PrintedPageStore(callback)
    job.run(task, _find_pending_pages(job, store), store)
    return store.failed_count


def run_ocr_job(job: Job, task: OcrTask, output: Path, *, is_directory: bool) -> int:
    """Read the pages that `output` lacks, and return the number of failed pages."""
    destination = Destination(output, is_directory, ".md")
    with destination.lock_journal(PAGES_FORMAT, "ocr") as journal:
        if not output.exists():  # deleting the output restarts the job
            journal.unlink(missing_ok=True)
        store = OcrResultStore(journal, destination, job, task.create_header())
        try:
            job.run(task, store.select_writable(_find_pending_pages(job, store)), store)
        finally:
            store.write_outputs(job.names.values())
    return store.failed_count


def _find_pending_pages(job: Job, store: JobStore[Any, OcrPage]) -> list[PendingItem]:
    pending = job.find_pending(store)
    for item, media in pending:
        if isinstance(media, Video | Audio):
            job.skip(f"{item.name}: {'a video' if isinstance(media, Video) else 'audio'} has no pages")
            del job.names[item.name]
    return [(item, media) for item, media in pending if item.name in job.names]

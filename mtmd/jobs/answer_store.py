"""The store of `mtmd ask`: one JSON line per item, with a header that identifies the prompt and model."""

import json
import math
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtmd.chat.reply import Reply
from mtmd.errors import Error
from mtmd.files import StrPath, is_url
from mtmd.formats import ANSWERS_FORMAT
from mtmd.jobs.journal.file_tracking import classify_missing, count_missing_parts
from mtmd.jobs.journal.inputs import JobInput, canonicalize_path
from mtmd.jobs.journal.journal import Journal
from mtmd.jobs.journal.state import Entry, JobStore
from mtmd.output import Kind, Output

_HEADER_KEYS = {"fingerprint": "model", "prompt": "prompt", "schema": "schema", "settings": "choice of flags"}
_REPLY_KEYS = "text", "finish_reason", "reasoning", "prompt_tokens", "completion_tokens"
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split on these


def _is_answer_journal(path: Path) -> bool:
    for _, _, line in (journal := Journal(path)).iter_lines():
        return "mtmd" in dict(json.loads(line.decode()))
    return not journal.is_truncated


ANSWER_JOURNAL = Kind("a file of mtmd's answers, each on one line of UTF-8", _is_answer_journal)


class ReplySummary(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str


class AnswerStore(JobStore[ReplySummary, Reply]):
    """The answers in a locked file. Failures are retried, as are truncated replies if a limit was raised."""

    stored_format = ANSWERS_FORMAT
    damaged_line_message = "is not an answer of mtmd ask in UTF-8; correct or delete that line"
    truncated_count = 0
    """The number of this run's replies that were truncated."""

    def __init__(
        self, output: Output, max_tokens: int | None, context_size: int | None, *, has_schema: bool
    ) -> None:
        self._output, self._max_tokens, self._context_size = output, max_tokens, context_size
        self._has_schema, self._needs_data_upgrade = has_schema, False
        self.header: dict[str, Any] = {}
        super().__init__(Path(output.path))

    def validate_header(self, expected: Mapping[str, Any], display_path: StrPath) -> None:
        """Raise if the stored answers have another model, prompt, schema or options than `expected`."""
        if mismatch := self.find_mismatch(expected):
            mismatch += f", {self.header.get('model')}" if mismatch == "model" else ""
            raise Error(f"{display_path} was made with another {mismatch}; use the same, or another file")
        self.header = {**ANSWERS_FORMAT.to_header(), **expected} | self.header

    def find_mismatch(self, header: Mapping[str, Any]) -> str | None:
        keys = (key for key in _HEADER_KEYS if self.header and self.header[key] != header[key])
        return next((_HEADER_KEYS[key] for key in keys), None)

    def add_result(self, item: JobInput, result: Reply) -> None:
        self._append_answer(item, {key: getattr(result, key) for key in _REPLY_KEYS})
        self.stored_count += 1
        self.truncated_count += result.finish_reason != "stop"

    def add_failure(self, item: JobInput, cause: str) -> None:
        """Record the failure, unless a truncated answer for the same content is stored."""
        earlier = self.get_records([item.name]).get(item.name)
        is_current = earlier and earlier.version.has_same_content(item.version)
        if not (earlier and is_current) or earlier.summary.finish_reason == "error":
            reply = dict(zip(_REPLY_KEYS, ("", "error", "", 0, 0), strict=True))
            self._append_answer(item, reply | {"error": cause})

    def iter_entries(self) -> Iterator[dict[str, Any]]:
        return map(self._add_parsed_data, self.read_entries(self.get_records()))

    def get_failed_names(self) -> set[str]:
        records = self.get_records()
        return {name for name in records if records[name].summary.finish_reason == "error"}

    def drop_resolved_failures(self, names: Mapping[str, str]) -> None:
        """Drop the failures of documents that now open. `names` maps this run's items to their files."""
        for name in self.get_failed_names().intersection(names.values()).difference(names):
            del self._records[name]

    def prune(self, inputs: Collection[str]) -> tuple[int, int]:
        """Drop the entries of deleted files. Return their count, and that of unreachable files' entries."""

        def locate_file(file: str) -> str:
            paths = filter(None, [self.get_path(file), canonicalize_path(file)])
            return min(paths, key=count_missing_parts)  # the journal may have moved without the inputs

        records = self.get_records()
        files = [record.file for record in records.values() if not is_url(record.file)]
        deleted, unreachable = classify_missing({file: locate_file(file) for file in files}, inputs)
        self._records = {name: record for name, record in records.items() if record.file not in deleted}
        return len(records) - len(self._records), sum(file in unreachable for file in files)

    def compact(self) -> None:
        """Rewrite the journal with one line per item, dropping superseded and stale lines."""
        has_stale_lines = self.line_count != len(records := self.get_records()) or self.journal.is_truncated
        if has_stale_lines or self._needs_data_upgrade or not self._output.target.exists():
            upgraded = map(self.encode_entry, self.iter_entries())
            lines = upgraded if self._needs_data_upgrade else (line for line, _ in self.read_lines(records))
            self.journal.rewrite(self._output, lines)
            self._needs_data_upgrade = False
            self.read_journal()

    def store_relinked(self, entries: Sequence[Entry], renamed_files: Collection[str]) -> None:
        """Append `entries`. The lines of `renamed_files` are removed by the next `compact`."""
        self.append_entries(entries)
        self._records = {name: r for name, r in self._records.items() if r.file not in renamed_files}

    def encode_entry(self, entry: Mapping[str, Any]) -> bytes:
        """Encode `entry` as UTF-8, escaping lone surrogates, which a file name may contain."""
        return json.dumps(entry, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace")

    def _append_answer(self, item: JobInput, answer: dict[str, Any]) -> None:
        entry = self._add_parsed_data({"name": item.name, **answer}) | {"max_tokens": self._max_tokens}
        self.append_entries([entry | self.describe_input(item) | {"mtmd": self.header}])

    def _add_parsed_data(self, entry: dict[str, Any]) -> dict[str, Any]:
        if self._has_schema and "data" not in entry:
            entry["data"] = None
            with suppress(ValueError, RecursionError):  # a number may overflow to infinity, which is not JSON
                if entry["finish_reason"] == "stop":
                    json.dumps(data := json.loads(entry["text"]), allow_nan=False)
                    entry["data"] = data
        return entry

    def _summarize_entry(self, entry: Entry) -> ReplySummary:
        path, header = self.journal.path, entry["mtmd"]
        ANSWERS_FORMAT.check_version(header["version"], source=path)
        if (finish_reason := sys.intern(entry["finish_reason"])) != "error":  # a failure sets no header
            self.header = self.header or {key: header[key] for key in ("model", *_HEADER_KEYS)}
            if mismatch := self.find_mismatch(header):
                raise Error(f"{path} joins two runs: {entry['name']} has another {mismatch}; split the file")
        self._needs_data_upgrade |= self._has_schema and "data" not in entry
        return ReplySummary(entry["prompt_tokens"], entry["completion_tokens"], finish_reason)

    def is_final(self, summary: ReplySummary) -> bool:
        limit = math.inf if self._max_tokens is None else self._max_tokens
        token_limit = min(limit, (self._context_size or math.inf) - summary.prompt_tokens)
        if summary.finish_reason == "length":
            return summary.completion_tokens >= token_limit
        return summary.finish_reason != "error"


class PrintedAnswerStore(AnswerStore):
    """Also prints each line to stdout, with its path relative to the working directory."""

    def append_entries(self, entries: Iterable[Mapping[str, Any]]) -> None:
        for entry in entries:
            super().append_entries([entry])
            print(self.encode_entry(entry).decode(), flush=True)

    def describe_input(self, item: JobInput) -> Entry:
        return item.to_entry(os.path.relpath(item.source))

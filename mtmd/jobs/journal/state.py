"""The state of a long job: which lines of its journal are current, and which content each describes."""

import json
import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mtmd.errors import MediaError
from mtmd.files import exists, is_url
from mtmd.formats import StoredFormat
from mtmd.jobs.journal.inputs import FileVersion, JobInput, canonicalize_path, rename_entry
from mtmd.jobs.journal.journal import Journal
from mtmd.urls import without_secrets

Entry = dict[str, Any]
"""A parsed line."""
_PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError
_INPUT_KEYS = "path", "folder", *FileVersion._fields


class Record[Summary](NamedTuple):
    """The part of a line that stays in memory. The rest is read again from `offset`."""

    file: str
    version: FileVersion
    offset: int
    summary: Summary


class JobState[Summary](ABC):
    """A parsed journal. A name's last line is current, unless a later line gives its file other content."""

    damaged_line_message: str

    def __init__(self, path: Path) -> None:
        self.journal = Journal(path)
        self._directory = os.path.dirname(os.path.realpath(path))  # noqa: PTH120
        self.read_journal()

    @abstractmethod
    def _summarize_entry(self, entry: Entry) -> Summary | None:
        """Return what stays in memory of a line, or None if it only retires its file's earlier lines."""

    def _parse_line(self, line: bytes) -> Entry:
        return dict(json.loads(line.decode()))

    def read_journal(self) -> None:
        self._records: dict[str, Record[Summary]] = {}
        self.versions: dict[str, FileVersion] = {}
        """Each file's version, as its last line gives it."""
        self._stored_paths: dict[str, str] = {}
        self.line_count = 0
        for line_number, offset, line in self.journal.iter_lines():
            try:
                self._apply_line(line, offset)
            except _PARSE_ERRORS as error:
                message = f"{self.journal.path}: line {line_number} {self.damaged_line_message}"
                raise MediaError(message) from error

    def get_records(self, names: Iterable[str] | None = None) -> dict[str, Record[Summary]]:
        """Return the current records of `names`, or all of them."""
        records = ((name, self._records.get(name)) for name in (self._records if names is None else names))
        return {name: record for name, record in records if record and self._is_current(record)}

    def get_path(self, file: str) -> str | None:
        """Return the absolute path that `file` had when it was stored, if its line has one."""
        path = self._stored_paths.get(file)
        if path is None or os.path.isabs(path):  # noqa: PTH117
            return path
        return os.path.normpath(os.path.join(self._directory, path))  # noqa: PTH118

    def read_entries(self, records: Mapping[str, Record[Summary]]) -> Iterator[Entry]:
        return (entry for _, entry in self.read_lines(records))

    def read_lines(self, records: Mapping[str, Record[Summary]]) -> Iterator[tuple[bytes, Entry]]:
        """Yield each record's line and entry. This detects an edit that keeps the journal's size."""
        self.journal.validate_unchanged()
        lines = self.journal.read_lines_at(record.offset for record in records.values())
        for name, line in zip(records, lines, strict=True):
            try:
                is_same_line = (entry := self._parse_line(line))["name"] == name
            except _PARSE_ERRORS:
                is_same_line = False
            if not is_same_line:
                raise self.journal.create_changed_error()
            yield line, entry

    def _is_current(self, record: Record[Summary]) -> bool:
        latest = self.versions[record.file]
        return record.version is latest or record.version.has_same_content(latest)

    def _apply_line(self, line: bytes, offset: int) -> None:
        entry = self._parse_line(line)
        file, version = sys.intern(entry["file"]), FileVersion.from_entry(entry)
        if (summary := self._summarize_entry(entry)) is not None:
            self._records[sys.intern(entry["name"])] = Record(file, version, offset, summary)
        if "path" in entry:
            self._stored_paths[file] = sys.intern(entry["path"])
        self.versions[file] = version
        self.line_count += 1


class JobStore[Summary, Result](JobState[Summary]):
    """A job state that names inputs and stores results. Open it only while holding its journal's lock."""

    stored_format: StoredFormat
    stored_count = 0
    """The number of this run's results that are on disk."""

    def __init__(self, path: Path) -> None:
        self._resolve_directory = cache(os.path.realpath)
        self._new_names: dict[str, str] = {}
        super().__init__(path)

    @abstractmethod
    def add_result(self, item: JobInput, result: Result) -> None: ...

    def commit(self) -> None:
        """Write the results that are buffered."""

    def add_failure(self, item: JobInput, cause: str) -> None:
        self.retire_other_content(item)

    def is_final(self, summary: Summary) -> bool:
        """Return whether a stored result needs no second attempt."""
        return True

    def has_result(self, item: JobInput) -> bool:
        record = self._records.get(item.name)
        if record is None or not (self._is_current(record) and record.version.has_same_content(item.version)):
            return False
        return self.is_final(record.summary)

    def is_done(self, item: JobInput) -> bool:
        return self.has_result(item)

    def is_status_current(self, item: JobInput) -> bool:
        """Return whether the journal has the input's present path, status and content."""
        stored = self.versions.get(item.file)
        return bool(
            stored
            and stored.has_same_status(item.version)
            and stored.has_same_content(item.version)
            and self.get_path(item.file) in (None, item.source)
        )

    def retire_other_content(self, item: JobInput) -> bool:
        """Make the lines about other content of `item.file` stale, and return whether there are any."""
        stored = self.versions.get(item.file)
        if has_changed := stored is not None and not stored.has_same_content(item.version):
            self.versions[item.file] = item.version
        return has_changed

    def append_entries(self, entries: Iterable[Mapping[str, Any]]) -> None:
        if lines := list(map(self.encode_entry, entries)):
            offset = self.journal.append(lines)
            for line in lines:
                self._apply_line(line, offset)
                offset += len(line) + 1

    def encode_entry(self, entry: Mapping[str, Any]) -> bytes:
        return json.dumps(entry).encode()

    def describe_input(self, item: JobInput) -> Entry:
        """Return the input's keys. Its path is relative: a project can move, and no parent is disclosed."""
        return item.to_entry(os.path.relpath(item.source, self._directory))

    def relink_entry(self, entry: Entry, item: JobInput) -> Entry:
        """Return a stored line as one about `item`'s file, which has the same content."""
        described = self.describe_input(item)
        relinked = {key: value for key, value in entry.items() if key in described or key not in _INPUT_KEYS}
        relinked |= described | {"name": rename_entry(entry, item.file)["name"]}
        if "mtmd" in entry:
            relinked["mtmd"] = entry["mtmd"] | self.stored_format.to_header()
        return relinked

    def store_relinked(self, entries: Sequence[Entry], renamed_files: Collection[str]) -> None:
        """Store the lines that `follow_content` has relinked, and remove those of the files' old names."""
        self.append_entries(entries)

    def preserve_results(self, files: Collection[str]) -> None:
        """Called before the results of `files` are replaced, when no other input has their content."""

    def identify_input(self, argument: str, version: FileVersion) -> JobInput:
        """Return the file or URL under its stored name, or under its first spelling in this run.

        The file is hashed only if its status is unknown and a stored file has its size.
        """
        if is_url(argument):
            name = self._name_download(argument, version)
            return JobInput(name, name, version, argument)
        path = canonicalize_path(argument, self._resolve_directory)
        files_at_path = self._files_by_path.get(path, ())
        for file in files_at_path:
            if self.versions[file].has_same_status(version):
                return JobInput(file, file, version._replace(digest=self.versions[file].digest), path)
        if version.size in self._stored_sizes:
            version = version.with_digest(path)
        # After a merge, one path may have several contents. Only one of them has the plain name.
        by_preference = sorted(
            files_at_path, key=lambda file: (not self.versions[file].has_same_content(version), len(file))
        )
        spellings = argument, self._files_by_spelling.get(path)
        stored_names = *by_preference, *(f for f in spellings if f and self._is_same_file(f, path, version))
        new_name = path if argument in self.versions else argument
        name = stored_names[0] if stored_names else self._new_names.setdefault(path, new_name)
        return JobInput(name, name, version, path)

    def _is_same_file(self, file: str, path: str, version: FileVersion) -> bool:
        """Return whether the stored name `file`, which resolves to `path` here, was stored for that file."""
        if (stored := self.versions.get(file)) is None:
            return False
        if (stored_path := self.get_path(file)) is None or Path(file).is_absolute():
            return True
        if exists(stored_path) and Path(stored_path).samefile(path):
            return True
        return stored.has_same_content(version) and not (stored.digest and exists(stored_path))

    def _name_download(self, url: str, version: FileVersion) -> str:
        """Return a name without secrets. URLs that differ only in a signed query get distinct names."""
        if (name := without_secrets(url)) == url or url in self.versions:
            return url
        is_taken = name in self.versions or name in self._new_names
        self._new_names[name] = name
        unique_name = f"{name}?crc32={int(version.mtime_ns):08x}" if is_taken else name
        return self._downloads_by_content.setdefault((name, version[:2]), unique_name)

    @cached_property
    def _stored_sizes(self) -> set[int]:
        return {version.size for version in self.versions.values()}

    @cached_property
    def _files_by_path(self) -> dict[str | None, list[str]]:
        files = defaultdict[str | None, list[str]](list)
        for file in self._stored_paths:
            files[self.get_path(file)].append(file)
        return files

    @cached_property
    def _files_by_spelling(self) -> dict[str, str]:
        return {canonicalize_path(file, self._resolve_directory): file for file in self.versions}

    @cached_property
    def _downloads_by_content(self) -> dict[tuple[str, object], str]:
        urls = filter(is_url, self.versions)
        return {(without_secrets(url).partition("?crc32=")[0], self.versions[url][:2]): url for url in urls}

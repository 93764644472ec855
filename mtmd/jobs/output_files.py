"""The base of stores that write results to output files, with a hidden journal beside them."""

import os
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from mtmd.errors import Error
from mtmd.files import exists, is_url
from mtmd.formats import StoredFormat
from mtmd.jobs.journal.inputs import JobInput
from mtmd.jobs.journal.state import Entry, JobStore
from mtmd.jobs.runner import Job
from mtmd.jobs.task import PendingItem
from mtmd.output import INTERNAL, Kind, check_output, explained_writing, lock_output


class Destination(NamedTuple):
    """The value of `-o`: one file, or a directory that gets a file for each input."""

    path: Path
    is_directory: bool
    suffix: str
    """The suffix of a new file in the directory."""

    @contextmanager
    def lock_journal(self, stored_format: StoredFormat, command: str) -> Iterator[Path]:
        path = self.path
        name = stored_format.name if self.is_directory else path.name
        journal = (path if self.is_directory else path.parent) / f".{name}.jsonl"
        with explained_writing(path):
            journal.parent.mkdir(parents=True, exist_ok=True)
        with lock_output(journal, INTERNAL, if_busy=f"{path}: another mtmd {command} is writing it"):
            yield journal


class OutputFileStore[Summary, Result](JobStore[Summary, Result]):
    """Assigns each input a permanent output file. Outputs are named relative to the journal."""

    def __init__(self, journal: Path, destination: Destination, job: Job) -> None:
        self._destination, self._job = destination, job
        self._outputs: dict[str, str] = {}
        self._rejected_outputs: set[str] = set()
        super().__init__(journal)

    def get_output(self, item: JobInput) -> str:
        if item.file not in self._outputs:
            self._outputs[item.file] = self._name_output(item)
        return self._outputs[item.file]

    def resolve_output(self, output: str) -> Path:
        return self.journal.path.parent / output

    @abstractmethod
    def get_output_kind(self, output: str) -> Kind:
        """Return the test of whether the file `output` is this journal's and unedited."""

    def is_writable(self, output: str) -> bool:
        if output not in self._rejected_outputs:
            with self._reporting_errors(output):
                check_output(self.resolve_output(output), self.get_output_kind(output))
        return output not in self._rejected_outputs

    def select_writable(self, pending: Iterable[PendingItem]) -> list[PendingItem]:
        return [(item, media) for item, media in pending if self.is_writable(self.get_output(item))]

    def relink_entry(self, entry: Entry, item: JobInput) -> Entry:
        output = entry["output"] if entry["file"] == item.file else self.get_output(item)
        return super().relink_entry(entry, item) | {"output": output}

    def _reserve_backup(self, output: str) -> Path:
        """Return and report a free path for the result of content that has left its input's path."""
        path = self.resolve_output(output)
        candidates = (path.with_stem(f"{path.stem}.old-{number}") for number in count(1))
        backup = next(candidate for candidate in candidates if not exists(candidate))
        message = f"{path}: its earlier input has changed or gone, so that result is kept as {backup.name}"
        warnings.warn(message, stacklevel=2)
        return backup

    @contextmanager
    def _reporting_errors(self, output: str) -> Iterator[None]:
        """Report an output's error as a skipped item, so that the other outputs are still written."""
        try:
            yield
        except Error as error:
            self._rejected_outputs.add(output)
            self._job.skip(str(error))

    def _validate_output(self, entry: Mapping[str, str]) -> str:
        if Path(output := entry["output"]).anchor or ".." in Path(output).parts:
            raise ValueError(output)
        return output

    def _name_output(self, item: JobInput) -> str:
        """Mirror the input's path below the input directory that contains it."""
        if not self._destination.is_directory:
            return self._destination.path.name
        path = Path(item.file.partition("?")[0] if is_url(item.source) else item.source)
        roots = (root for root in self._input_directories if path.is_relative_to(root))
        relative = next((path.relative_to(root) for root in roots), Path(path.name))
        stems = chain([relative.with_suffix(""), relative], (f"{relative}.{n}" for n in count(2)))
        candidates = (f"{stem}{self._destination.suffix}" for stem in stems)
        output = next(
            name
            for name in candidates
            if name.casefold() not in self._reserved_outputs and not exists(self.resolve_output(name))
        )
        self._reserved_outputs.add(output.casefold())
        return output

    @cached_property
    def _reserved_outputs(self) -> set[str]:
        return {output.casefold() for output in self._outputs.values()}

    @cached_property
    def _input_directories(self) -> list[Path]:
        return [Path(argument).resolve() for argument in self._job.inputs if os.path.isdir(argument)]  # noqa: PTH112

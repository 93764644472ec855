"""The job loop: skip completed items, run the task on the others, and store each result as it arrives."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtmd.errors import Error, MediaError, or_raise
from mtmd.files import split_page
from mtmd.jobs.journal.file_tracking import follow_content
from mtmd.jobs.journal.inputs import FileVersion, JobInput
from mtmd.jobs.journal.state import JobStore
from mtmd.jobs.listing import FileLister
from mtmd.jobs.ray_runner import RayRunner
from mtmd.jobs.task import BatchTask, PendingItem, run_task
from mtmd.media.opener import Opener
from mtmd.progress import counting_bar, make_room
from mtmd.urls import without_secrets


@dataclass(kw_only=True)
class Job:
    """A run's inputs, and the counts of their items by outcome."""

    inputs: list[str]
    listing: FileLister
    opener: Opener
    ray: RayRunner | None
    report: Callable[[str], None]
    progress: bool
    start_time: float = field(default_factory=time.perf_counter)
    stored_count: int = 0
    unchanged_count: int = 0
    failed_count: int = 0
    moved_count: int = 0
    upgraded_count: int = 0
    names: dict[str, str] = field(default_factory=dict)
    """Every item's name in order, with its file. A page may be named both alone and through its document."""
    _arguments: list[str | MediaError] = field(default_factory=list, init=False)

    def list_inputs(self, output: Path | None) -> None:
        self._arguments = list(self.listing.iter_files(self.inputs, output))
        if not self._arguments:
            kinds = "images, documents" if "picture" in self.listing.kinds else "recordings"
            raise MediaError(f"there are no {kinds} or videos among the inputs")

    def find_pending(self, store: JobStore[Any, Any]) -> list[PendingItem]:
        """Return the items whose content has no complete result in `store`."""
        files, pending = dict[str, JobInput](), list[PendingItem]()
        with counting_bar("checking", len(self._arguments), self.progress) as bar:
            for argument in self._arguments:
                try:
                    files[or_raise(argument)] = self._identify_file(or_raise(argument), store)
                except MediaError as error:
                    make_room(bar)
                    self.skip(str(error))
                bar.update()
        moved_files = follow_content(store, files.values())
        with counting_bar("opening", len(files), self.progress) as bar:
            for argument, file in files.items():
                try:
                    items = self._expand_file(argument, file, store)
                except MediaError as error:
                    make_room(bar)
                    self.skip(str(error))
                    continue
                for item, media in (pair for pair in items if pair[0].name not in self.names):
                    self.names[item.name] = item.file
                    if store.has_result(item):
                        self.moved_count += item.file in moved_files
                        self.unchanged_count += item.file not in moved_files
                    if not store.is_done(item):
                        pending.append((item, media))
                bar.update()
        return pending

    def run[Result](
        self, task: BatchTask[Result], pending: Sequence[PendingItem], store: JobStore[Any, Result]
    ) -> None:
        """Store the items' results. The progress bar counts only what is on disk."""
        if not pending:
            return
        if self.ray:
            results = self.ray.run(task, self.opener, [item for item, _ in pending])
        else:
            results = run_task(task, pending)
        with closing(results), counting_bar("stored", len(pending), self.progress) as bar:
            try:
                for item, result in results:
                    if isinstance(result, Error):
                        make_room(bar)
                        cause = _remove_name_prefix(result, item)
                        self.skip(f"{without_secrets(item.name)}: {cause}")
                        store.add_failure(item, cause)
                        bar.total = (bar.total or 1) - 1
                    else:
                        store.add_result(item, result)
                    del result  # or a long video's result would stay in memory during the next
                    bar.update(store.stored_count - self.stored_count - bar.n)
            finally:
                store.commit()
                self.stored_count = store.stored_count

    def skip(self, message: str) -> None:
        self.failed_count += 1
        self.report(message)

    def _identify_file(self, argument: str, store: JobStore[Any, Any]) -> JobInput:
        """Identify an input. Its status is read first, so the next run detects a concurrent change."""
        path, _ = split_page(argument)
        content = self.opener.contents.get(path)
        version = FileVersion.from_path(path) if content is None else FileVersion.from_download(content)
        return store.identify_input(path, version)

    def _expand_file(self, argument: str, file: JobInput, store: JobStore[Any, Any]) -> list[PendingItem]:
        """Return the items in a file. A file that is a single completed item is not opened."""
        path, _ = split_page(argument)

        def create_item(name: str) -> JobInput:
            return file if name == path else file._replace(name=file.file + name.removeprefix(path))

        if store.is_done(item := create_item(argument)):
            return [(item, argument)]
        try:
            return [(create_item(name), media) for name, media in self.opener.expand(argument)]
        except MediaError as error:
            store.add_failure(item, _remove_name_prefix(error, item, argument))
            raise


def _remove_name_prefix(error: Error, item: JobInput, *other_names: str) -> str:
    message = str(error)
    for name in (item.name, item.location, *other_names):
        message = message.removeprefix(f"{without_secrets(name)}: ")
    return message

"""The interface of a job's computation, which runs in this process or on a Ray worker."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, ClassVar, Protocol

from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import Error
from mtmd.jobs.journal.inputs import JobInput
from mtmd.preprocess.preprocessor import Media

PendingItem = tuple[JobInput, Media]


class BatchTask[Result](Protocol):
    """A dataclass that loads its models lazily, and pickles without them."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def loader(self) -> Loader: ...

    @property
    def fingerprint(self) -> str: ...

    def with_absolute_paths(self) -> "BatchTask[Result]":
        """Return a copy whose paths are valid in any working directory."""

    def iter_results(self, media_items: Iterable[Media | Error]) -> Iterator[Result | Error]:
        """Load the model, and return a lazy result for each item, in order."""


def run_task[Result](
    task: BatchTask[Result], pending: Iterable[tuple[JobInput, Media | Error]]
) -> Generator[tuple[JobInput, Result | Error], None, None]:
    """Yield each item with its digest and its result.

    A file is hashed just before the task reads it: the second read comes from the page cache, and if the
    file changes in between, the next run finds another digest.
    """
    hashed_items = deque[JobInput]()

    def iter_media() -> Iterator[Media | Error]:
        for item, media in pending:
            hashed_items.append(item.with_digest())
            yield media

    yield from map(lambda result: (hashed_items.popleft(), result), task.iter_results(iter_media()))  # noqa: C417

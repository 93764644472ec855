"""The `mtmd ask` job: one prompt for each item."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import xxhash

from mtmd.chat.chat import Chat
from mtmd.chat.loading import chat_of
from mtmd.chat.messages import MARKER, Prompt
from mtmd.chat.reply import Reply, iter_steps, run_in_order
from mtmd.errors import Error, caught, or_raise
from mtmd.extras import parquet
from mtmd.files import short_name
from mtmd.generation.backends.model_metadata import read_declared_context
from mtmd.jobs.answer_store import ANSWER_JOURNAL, AnswerStore, PrintedAnswerStore
from mtmd.jobs.answer_tables import TABLE_SUFFIXES, build_columns, is_parquet, write_answers
from mtmd.jobs.chat_task import ChatTask
from mtmd.jobs.runner import Job
from mtmd.jobs.table_output import ANSWER_TABLE, get_journal_path, was_deleted
from mtmd.media.opener import Opener
from mtmd.output import Output, lock_output


class WholeDocumentOpener(Opener):
    """Opens a file as a single item: the list of all its pages."""

    def expand(self, path: str, **kinds: bool) -> list[tuple[str, Any]]:
        return [(path, [media for _, media in super().expand(path, **kinds)])]


class AskSummary(NamedTuple):
    truncated_count: int
    pruned_count: int = 0
    unreachable_count: int = 0


@dataclass(frozen=True, kw_only=True)
class GenerationTask(ChatTask):
    """The model, the prompt and the generation options."""

    messages: Prompt
    options: Mapping[str, Any]
    """Keyword arguments for `Chat.generate`."""
    fps: float | None = None
    sound: bool | None = None
    whole_pages: str | None = None
    """The page selection, if each item is a whole document."""
    inherit_srgb: bool = False
    """Whether to disable `to_srgb` when resuming a file that was started without it."""

    def match_store(self, store: AnswerStore) -> "GenerationTask":
        """Return this task with the `to_srgb` setting that resuming `store` requires."""
        without_srgb = replace(self, loader=replace(self.loader, to_srgb=False))
        is_without_srgb = store.header.get("settings") == without_srgb._compute_digests()["settings"]
        return without_srgb if self.inherit_srgb and is_without_srgb else self

    def create_header(self) -> dict[str, str]:
        return super().create_header() | self._compute_digests()

    def _compute_digests(self) -> dict[str, str]:
        """Hash the prompt, the schema and the settings. Token limits are excluded."""
        settings = {name: value for name, value in self.options.items() if name != "max_new_tokens"}
        schema = settings.pop("json_schema")
        settings |= {name: getattr(self.loader, name) for name in ("overrides", "to_srgb", "chat_template")}
        settings |= {"fps": self.fps, "is_mute": self.sound is False, "whole": self.whole_pages}
        settings["speech_model"] = self.loader.speech_model and short_name(str(self.loader.speech_model))
        settings = {name: value for name, value in sorted(settings.items()) if value}
        settings |= {"thinking": False} if self.options["thinking"] is False else {}
        parts = {"prompt": self.messages, "schema": schema, "settings": settings}
        return {name: xxhash.xxh3_64_hexdigest(json.dumps(part).encode()) for name, part in parts.items()}

    @cached_property
    def _chat(self) -> Chat:
        return chat_of(self.loader)

    def iter_results(self, media_items: Any) -> Iterator[Reply | Error]:
        if not self.whole_pages:
            return self._chat.generate_many(self.messages, media_items, on_error="yield", **self.options)
        chat = self._chat

        def generate_reply(pages: list[Any] | Error) -> Generator[None, None, Reply]:
            *history, last = cast(Sequence[Mapping[str, Any]], self.messages)
            message = {**last, "content": last["content"].replace(MARKER, MARKER * len(or_raise(pages)))}
            return iter_steps(chat.stream([*history, message], or_raise(pages), **self.options))

        return run_in_order(caught(generate_reply, media_items), self.loader.parallel)

    def open_store(self, output: Output, store_class: type[AnswerStore] = AnswerStore) -> AnswerStore:
        context_size = self.loader.context or read_declared_context(self.loader.text())
        has_schema = self.options["json_schema"] is not None
        return store_class(output, self.options["max_new_tokens"], context_size, has_schema=has_schema)


def print_answers(job: Job, task: GenerationTask) -> AskSummary:
    with TemporaryDirectory() as path, lock_output(Path(path, "answers.jsonl"), ANSWER_JOURNAL) as journal:
        store = task.open_store(journal, PrintedAnswerStore)
        store.validate_header(task.create_header(), "stdout")
        job.run(task, job.find_pending(store), store)
    return AskSummary(store.truncated_count)


def run_ask_job(job: Job, task: GenerationTask, output: Path, *, should_prune: bool) -> AskSummary:
    """Generate the answers that `output` lacks."""
    is_table, if_busy = output.suffix.lower() in TABLE_SUFFIXES, f"{output}: another mtmd ask is writing it"
    columns = build_columns(task.options["json_schema"])
    if is_parquet(output):
        parquet()  # raises if pyarrow is not installed
    with ExitStack() as stack:
        table = stack.enter_context(lock_output(output, ANSWER_TABLE, if_busy=if_busy)) if is_table else None
        journal_path = get_journal_path(output) if table else output
        journal = stack.enter_context(lock_output(journal_path, ANSWER_JOURNAL, if_busy=if_busy))
        if table and was_deleted(output):
            journal.target.unlink(missing_ok=True)
        task = task.match_store(store := task.open_store(journal))
        store.validate_header(task.create_header(), journal.path if table and not output.exists() else output)
        try:
            pending = job.find_pending(store)
            if table and pending and not output.exists():  # deleting it after a kill restarts the job
                store.compact()
                write_answers(table, store, columns)
            job.run(task, pending, store)
            store.drop_resolved_failures(job.names)
            return AskSummary(store.truncated_count, *(store.prune(job.inputs) if should_prune else ()))
        finally:
            store.compact()
            if table:
                write_answers(table, store, columns)

"""Callables for Ray Data's `map_batches`. This module does not import Ray."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from mtmd.chat.loading import ChatLoader
from mtmd.chat.messages import Prompt
from mtmd.chat.options import ReplyOptions
from mtmd.checkpoint.loading.loader import Loader
from mtmd.embedding.storage import check_storage
from mtmd.errors import Error, MediaError
from mtmd.files import StrPath, as_utf8
from mtmd.index.embedder import Embedder
from mtmd.jobs.ask_task import GenerationTask
from mtmd.jobs.ray_runner import Columns, open_cells, to_object_array
from mtmd.media.opener import Opener
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.preprocessor import Media


class EncodeStage:
    """Adds two columns to a batch: `embedding`, for `Embedding.load`, and `error`, "" on success.

    It loads its encoder on the first batch, and pickles without it.

    Args:
        source: The tower, as for `mtmd.load`.
        column: The column of media: paths (`path#page=N` for a page), files' bytes or arrays.
        dtype: As for `Embedding.save`.
        pool: "mean" for one row per image, or "model" for Qwen3-VL-Embedding's own vector.
        load_options: Keyword arguments for `mtmd.load`.
    """

    def __init__(
        self,
        source: StrPath,
        *,
        column: str = "path",
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        dtype: str = "float32",
        pool: str | None = None,
        load_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_storage(dtype, pool)
        loader, budget = Loader(**load_options or {}), Budget(min_tokens, max_tokens)
        model = os.fspath(source)
        self._embedder = Embedder(model=model, loader=loader, budget=budget, dtype=dtype, pool=pool)
        self._column = column

    def __call__(self, batch: Mapping[str, Any]) -> Columns:
        results = list(self._embedder.embeddings(_open_column(batch, self._column, self._embedder.loader)))
        dtype = self._embedder.dtype
        files = (b"" if isinstance(result, Error) else result.to_bytes(dtype=dtype) for result in results)
        return {**batch, "embedding": to_object_array(files), "error": _create_error_column(results)}


class AskStage:
    """Like `EncodeStage`, but it adds the columns `text`, `finish_reason` and `error`.

    Args:
        model: As for `mtmd.load_chat`.
        prompt: The prompt for each item.
        column: The column of media, as for `EncodeStage`.
        load_options: Keyword arguments for `mtmd.load_chat`.
        options: Keyword arguments for `Chat.generate`.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        prompt: Prompt,
        column: str = "path",
        load_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        ReplyOptions(**options)
        loader = ChatLoader(model, **load_options or {})
        self._task = GenerationTask(loader=loader, messages=prompt, options=options)
        self._column = column

    def __call__(self, batch: Mapping[str, Any]) -> Columns:
        results = list(self._task.iter_results(_open_column(batch, self._column, self._task.loader)))
        names = "text", "finish_reason"
        columns = {name: to_object_array(getattr(result, name, "") for result in results) for name in names}
        return {**batch, **columns, "error": _create_error_column(results)}


def _open_column(batch: Mapping[str, Any], column: str, loader: Loader) -> Iterator[Media | Error]:
    if column not in batch:
        raise MediaError(f"the batch has no column {column!r}, only {', '.join(batch)}; set column=")
    return open_cells(batch[column], Opener(loader.get_read_options(), None, None))


def _create_error_column(results: Iterable[object]) -> NDArray[Any]:
    return to_object_array(as_utf8(str(result)) if isinstance(result, Error) else "" for result in results)

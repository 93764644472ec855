"""Encodes decoded items: their frames are batched for the runner, and duplicate frames are encoded once."""

import math
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mtmd.embedding import Embedding
from mtmd.encoding.batching import PatchBatch, batch_by_patches, prefetch_batches
from mtmd.encoding.runner import EncoderRunner, inference_context
from mtmd.errors import CheckpointError, Error, Hint, MediaError, advised, or_raise
from mtmd.interruption import raise_if_cancelled
from mtmd.preprocess.budget import Budget
from mtmd.preprocess.items import Item, SoundItem
from mtmd.preprocess.patches import Patches
from mtmd.preprocess.preprocessor import Media, Preprocessor
from mtmd.progress import progress_bar
from mtmd.types import Segment

_FrameAndTarget = tuple[Patches, Tensor]
_SLOW_SECONDS = 2.0
_BUDGET_HINT = "fewer tokens are faster", Hint("see {}", "max_tokens")


@dataclass(eq=False)
class Pipeline:
    """A preprocessor and a runner. `Encoder` wraps it, and chat, the server and jobs use it directly."""

    name: str
    lineage: str
    preprocessor: Preprocessor
    runner: EncoderRunner
    progress: bool | None
    _elapsed_seconds: float = field(default=0.0, init=False)

    @property
    def batch_patches(self) -> int:
        return self.runner.limits.batch_patches

    def encode_many(self, medias: Iterable[Media], budget: Budget) -> Iterator[Embedding | Error]:
        """Encode lazily and in order, while the next items are decoded."""
        batches = prefetch_batches(medias, self.preprocessor, budget, self.batch_patches)
        return (result for batch in batches for result in self.encode(batch))

    def encode(self, items: Sequence[Item | Error]) -> list[Embedding | Error]:
        """Encode `items` together. An item that is an error, or that fails to decode, returns its error."""
        return run_to_completion(self.iter_batches(items))

    def iter_batches(
        self, items: Sequence[Item | Error], on_progress: Callable[[float], object] | None = None
    ) -> Generator[bool, None, list[Embedding | Error]]:
        """Like `encode`, but yield around each batch, so that the caller can interleave other work.

        True means that the next step runs the tower, and False that it decodes frames.
        `on_progress` receives each completed fraction of the work.
        """
        config = self.runner.config
        results = [item if isinstance(item, Error) else self._allocate_embedding(item) for item in items]
        layouts = [result.layout for result in results if isinstance(result, Embedding)]
        min_tokens = config.preprocessing.sizing.least_tokens(config)
        hint = advised(*_BUDGET_HINT) if any(layout.tokens > min_tokens for layout in layouts) else ""
        total_work = len(config.tower.modes) * sum(layout.patches for layout in layouts)
        duplicates: list[tuple[Tensor, Tensor]] = []
        with progress_bar("encoding", total_work, self.progress, hint) as bar:

            def advance(amount: int) -> None:
                bar.update(amount)
                if on_progress and total_work:
                    on_progress(amount / total_work)

            def iter_unique_frames() -> Iterator[_FrameAndTarget]:
                for patches, target, original in _iter_frames(items, results, self.runner):
                    if original is None:
                        yield patches, target
                    else:
                        duplicates.append((target, original))
                        advance(len(config.tower.modes) * len(patches.pixels))

            frames = iter_unique_frames()
            for batch in batch_by_patches(frames, lambda frame: len(frame[0].pixels), self.batch_patches):
                yield True
                self._encode_batch(batch, advance)
                batch.items.clear()  # frees the pixels before the next batch is decoded
                if batch.is_full:  # otherwise it is the last, and nothing is left to decode
                    yield False
        for target, original in duplicates:
            target.copy_(original)
        return [self._finalize_embedding(result) for result in results]

    def _allocate_embedding(self, item: Item) -> Embedding | Error:
        layout, width = item.layout, self.runner.config.embedding_width
        token_count = sum(self.runner.config.head_rows(layout))
        try:
            values = torch.empty(token_count, width, dtype=torch.float32)
            return Embedding(values, layout, self.name, lineage=self.lineage, losses=item.losses)
        except RuntimeError:
            size = f"{layout.tokens:,} tokens ({4 * layout.tokens * width / 1e9:.0f} GB)"
            return MediaError(f"not enough memory for {size}; lower the budget")

    def _encode_batch(self, batch: PatchBatch[_FrameAndTarget], advance: Callable[[int], object]) -> None:
        """Encode the batch's frames, and write each frame's tokens to its target tensor."""
        start = time.perf_counter()
        frames, targets = zip(*batch.items, strict=True)

        def after_block() -> None:
            advance(batch.patch_count)
            raise_if_cancelled()

        tokens = self.runner(frames, after_block)
        for target, values in zip(targets, tokens.split([len(target) for target in targets]), strict=True):
            target.copy_(values)
        hint, was_slow = self.runner.kernels.performance_hint, self._elapsed_seconds > _SLOW_SECONDS
        self._elapsed_seconds += time.perf_counter() - start
        if hint and not was_slow and self._elapsed_seconds > _SLOW_SECONDS:
            warnings.warn(hint, stacklevel=2)

    def _finalize_embedding(self, result: Embedding | Error) -> Embedding | Error:
        if isinstance(result, Error):
            return result
        if not all(map(math.isfinite, result.values.aminmax())):
            return CheckpointError(f"{self.name}: the weights give NaN or infinity; the file may be damaged")
        projector = self.runner.config.head
        with inference_context(self.runner.kernels.device):
            values = projector.join(self.runner.model.projector, result.values, result.layout)
        return replace(result, values=values, pool=projector.pool)


@dataclass(eq=False)
class AudioVisualPipeline(Pipeline):
    """The pipeline of a model that has a vision tower and an audio encoder."""

    load_audio_pipeline: Callable[[], Pipeline]
    """Loads the audio encoder on demand, since many users never need it."""

    def iter_batches(
        self, items: Sequence[Item | Error], on_progress: Callable[[float], object] | None = None
    ) -> Generator[bool, None, list[Embedding | Error]]:
        visuals = [item.video if isinstance(item, SoundItem) else item for item in items]
        encoded = yield from super().iter_batches([item for item in visuals if item is not None], on_progress)
        results: list[Embedding | Error] = []
        for item, visual in zip(items, visuals, strict=True):
            parts = [] if visual is None else [encoded.pop(0)]
            if isinstance(item, SoundItem):
                pipeline = replace(self.load_audio_pipeline(), progress=self.progress)
                layout = item.layout.of(*item.layout.sound)
                audio = replace(item, layout=layout, config=pipeline.runner.config)
                parts = [self._concatenate(item, [*parts, *(yield from pipeline.iter_batches([audio]))])]
            results += parts
        return results

    def _concatenate(self, item: Item, parts: list[Embedding | Error]) -> Embedding | Error:
        if errors := [part for part in parts if isinstance(part, Error)]:
            return errors[0]
        values = torch.cat([or_raise(part).values for part in parts])
        return Embedding(values, item.layout, self.name, lineage=self.lineage, losses=item.losses)


def run_to_completion[T](steps: Generator[object, None, T]) -> T:
    """Exhaust `steps`, and return the generator's result."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result


def _iter_frames(
    items: Sequence[Item | Error], results: list[Embedding | Error], runner: EncoderRunner
) -> Iterator[tuple[Patches, Tensor, Tensor | None]]:
    """Yield each frame, its slice of the result, and the slice of an earlier identical frame, if any.

    An item that fails to decode has its entry in `results` replaced by the error.
    """
    for index, (item, result) in enumerate(zip(items, results, strict=True)):
        if isinstance(item, Error) or isinstance(result, Error):
            continue
        targets = result.values.split(runner.config.head_rows(item.layout))
        first_targets: dict[tuple[Segment, bytes], Tensor] = {}
        try:
            for frame, target in zip(item.frames(runner.kernels.device), targets, strict=True):
                key = frame.patches.layout.main, frame.digest() if len(targets) > 1 else b""
                first = first_targets.setdefault(key, target)
                yield frame.patches, target, None if first is target else first
        except MediaError as error:
            results[index] = error

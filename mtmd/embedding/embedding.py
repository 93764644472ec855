"""An encoder's result."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from mtmd.embedding import boxes, storage
from mtmd.embedding.layout_json import layout_from_json, layout_to_json
from mtmd.embedding.lineage import checked_lineage
from mtmd.errors import MediaError, brief
from mtmd.files import StrPath, why_unreadable
from mtmd.input_warnings import InputWarning
from mtmd.output import write_whole
from mtmd.types import Grid, Layout, TileGrid, VideoFrames


@dataclass(frozen=True, eq=False, repr=False)
class Embedding:
    """One item's tokens, with all that a prompt needs to place them."""

    values: Tensor
    """float32 on the CPU: [tokens, width]."""
    layout: Layout
    """Internal: the properties give its facts."""
    model: str
    """The name of the checkpoint that made it."""
    pool: str | None = None
    """What made it one row, if anything: "mean" for its tokens' average, or "model" for the model's head."""
    lineage: str | None = None
    """Internal: a sketch of that checkpoint, which towers tuned from it share."""
    losses: tuple[InputWarning, ...] = field(default=(), kw_only=True)
    """Internal: what was dropped or shrunk on its way. It is not stored."""

    @property
    def grid(self) -> Grid:
        return self.layout.grid

    @property
    def source_size(self) -> tuple[int, int]:
        """The upright picture's width and height."""
        return self.layout.source_size

    @property
    def resized_size(self) -> tuple[int, int]:
        """The width and height that the tower saw."""
        return self.layout.main.size

    @property
    def tiles(self) -> tuple[int, int] | None:
        """Rows and columns of tiles, if the picture was cut into some."""
        return main.tiles if isinstance(main := self.layout.main, TileGrid) else None

    @property
    def timestamps(self) -> tuple[float, ...] | None:
        """For a video, the second of every frame that was used."""
        return main.timestamps if isinstance(main := self.layout.main, VideoFrames) else None

    @property
    def sound_seconds(self) -> float:
        """How much sound it holds."""
        return round(sum(part.grid.frames * part.seconds for part in self.layout.sound), 6)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        tokens, width = self.values.shape
        return f"Embedding(tokens={tokens}, width={width}, grid={tuple(self.grid)}, model={self.model!r})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values.numpy(), dtype=dtype, copy=copy)

    def token_box(self, token: int) -> boxes.Box:
        """Return the source pixels that a token stands for: left, top, right and bottom."""
        if self.pool:
            raise MediaError("a pooled embedding has no tokens; its one row stands for the whole picture")
        return boxes.token_box(self.layout, token)

    def source_box(self, box: Sequence[float]) -> boxes.Box:
        """Move a box from the pixels of `resized_size` to those of `source_size`."""
        return boxes.source_box(self.layout, box)

    def pooled(self, pool: str | None = "mean") -> "Embedding":
        """Return the mean of the tokens as one row. It serves for search, and no longer for a prompt."""
        storage.check_storage(pool=pool)
        if self.pool or not pool:
            return self
        if pool == "model":
            raise MediaError("only a retriever can pool as the model does; see mtmd.load_retriever")
        return replace(self, values=self.values.mean(0, keepdim=True), pool=pool)

    def to_bytes(self, *, dtype: str = "float32") -> bytes:
        """Return the file that `save` writes."""
        self._write(file := io.BytesIO(), dtype)
        return file.getvalue()

    def save(self, path: StrPath, *, dtype: str = "float32") -> None:
        """Write a safetensors file in "float32", "float16" or "bfloat16". It replaces only an embedding."""
        with write_whole(path, storage.EMBEDDING) as draft, draft.open("wb") as file:
            self._write(file, dtype)

    def _write(self, file: IO[bytes], dtype: str) -> None:
        about = {
            "model": self.model,
            "layout": layout_to_json(self.layout),
            "pool": self.pool,
            "lineage": self.lineage,
        }
        storage.dump(file, self.values, dtype, self.grid, about)

    @classmethod
    def load(cls, path: StrPath | bytes) -> "Embedding":
        """Read a file that `save` wrote, or its bytes."""
        name = "the given bytes" if isinstance(path, bytes) else path
        try:
            with io.BytesIO(path) if isinstance(path, bytes) else Path(path).open("rb") as file:
                return restored(*storage.parse(file))
        except (OSError, ValueError, TypeError) as error:
            raise MediaError(f"{name}: {why_unreadable(error)}") from error
        except MediaError as error:
            raise error.about(name) from error.__cause__


def restored(values: Tensor, about: dict[str, Any]) -> Embedding:
    """Join stored values with their model, layout and pool, if they fit each other."""
    try:
        layout, pool = layout_from_json(about["layout"]), about.get("pool")
        storage.check_storage(pool=pool)
        rows = 1 if pool else layout.tokens
        if values.ndim != 2 or len(values) != rows or not values.is_floating_point():
            raise ValueError(f"its values are {list(values.shape)} of {values.dtype} for {rows} tokens")
        return Embedding(
            values.to(torch.float32), layout, str(about["model"]), pool, checked_lineage(about.get("lineage"))
        )
    except storage.DAMAGE as error:
        raise MediaError(f"damaged embedding file: {brief(error)}") from error

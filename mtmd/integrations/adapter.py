"""The modules that `accelerate` puts into a transformers model, in place of a tower or of its blocks."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from mtmd.encoding.runner import EncoderRunner, FusedStack, get_batch_limits, inference_context
from mtmd.errors import CheckpointError, MediaError
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.preprocess.patches import Patches, frames_of, with_geometry
from mtmd.preprocess.resizing import whole_layout
from mtmd.types import Grid, Size

Item = tuple[Tensor, Grid]
"""A picture or a clip: [patches, values], and its grid."""


class Adapter[Packed: (EncoderRunner, FusedStack)](nn.Module):
    """A stand-in for a module. Its results have the type and device that the model has been moved to."""

    like: Tensor

    def __init__(self, engine: Packed, old: Any, precision: str) -> None:
        super().__init__()
        self.engine: Packed = engine
        self.config, self.asked_precision = getattr(old, "config", None), precision
        self.register_buffer("like", next(old.parameters()).detach().new_empty(0), persistent=False)
        self.register_state_dict_pre_hook(_warn_of_missing_weights)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> "Adapter[Packed]":
        """Copies share the packed weights, which never change."""
        twin = type(self).__new__(type(self))
        memo |= {id(self): twin, id(self.engine): self.engine}
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise CheckpointError("an accelerated model cannot be pickled; call accelerate where it is to run")

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """HunyuanOCR takes its type from the first. The whole model's own list stays without it."""
        yield self.like

    def extra_repr(self) -> str:
        return f"mtmd's engine, {self.engine.kernels.precision} on {self.engine.kernels.device}"


def _warn_of_missing_weights(*_: object) -> None:
    # It is no error, since PEFT takes the whole state dict to save a text model's adapters.
    warnings.warn("this state dict lacks the vision tower, which accelerate has freed", stacklevel=2)


class Blocks(Adapter[FusedStack]):
    """The `encoder` of a CLIP, SigLIP or DINOv2. It takes the stem's [pictures, rows, width]."""

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor | None = None, **asked: object) -> Any:
        for name in ("output_hidden_states", "output_attentions"):
            if asked.get(name) or getattr(self.config, name, False):
                raise MediaError(
                    f"an accelerated tower has no {name}; for hidden states, use mtmd.load_model"
                )
        device, numbers = self.engine.kernels.device, range(len(self.engine.blocks))
        with inference_context(device):
            states: Any = inputs_embeds.to(device, torch.float32, copy=True)
            is_real = _real_rows(attention_mask, states)
            together = max(1, get_batch_limits(device).batch_patches // states.shape[1])
            for pictures, real in zip(states.split(together), is_real.split(together), strict=True):
                reach = AttentionMetadata.full(real.sum(1).tolist(), device)
                pictures[real] = self.engine(pictures[real], dict.fromkeys(numbers, reach), None)
        return BaseModelOutput(last_hidden_state=states.to(inputs_embeds))


def _real_rows(mask: Tensor | None, states: Tensor) -> Tensor:
    """Say which rows are not NaFlex's padding. Its mask is of booleans, or of what is added to logits."""
    if mask is None:
        return torch.ones(states.shape[:2], dtype=torch.bool, device=states.device)
    keys = (mask[:, 0, 0] if mask.ndim == 4 else mask).to(states.device)
    return keys == 0 if keys.is_floating_point() else keys.bool()


class Call(NamedTuple):
    """How a transformers model calls its tower."""

    attribute: str
    """The tower's name in the model."""
    forward: Callable[..., Any]
    """It takes a `WholeTower`, and then the model's arguments."""
    is_converted: bool = False
    """Whether transformers renames or reorders the weights as it loads them."""
    keeps: tuple[str, ...] = ()
    """Attributes inside the old tower that the new one has too, each under its last name."""


class WholeTower(Adapter[EncoderRunner]):
    """A tower from its pixels on. Its methods are what the functions in `towers.py` share."""

    def __init__(self, engine: EncoderRunner, old: Any, precision: str, call: Call) -> None:
        super().__init__(engine, old, precision)
        self.settings, self._forward = engine.config, call.forward
        self.patch_size = engine.config.preprocessing.patch_size
        self.spatial_merge_size = engine.config.preprocessing.merge_size
        self.has_deepstack = hasattr(old, "deepstack_visual_indexes")

    def forward(self, *arguments: Any, **named: Any) -> Any:
        given = (x for x in (*arguments, *named.values()) if isinstance(x, Tensor))
        if torch.is_grad_enabled() and any(x.requires_grad for x in given):
            raise MediaError("an accelerated tower gives no gradients; for those, use mtmd.load_model")
        with inference_context(self.engine.kernels.device):
            return self._forward(self, *arguments, **named)

    def frames(self, items: Iterable[Item], *, by_units: bool = False) -> Iterator[Patches]:
        """Split items into frames. Their patches come row by row, or else merge unit by merge unit."""
        side, merge = self.patch_size, self.spatial_merge_size
        for pixels, grid in items:
            size = Size(grid.cols * side, grid.rows * side)
            picture = whole_layout(self.settings, size, size)
            layout = picture.of(picture.main.first(grid.frames))
            if not by_units:
                pattern = "(row dy col dx) d -> (row col dy dx) d"
                pixels = rearrange(pixels, pattern, col=grid.cols // merge, dy=merge, dx=merge)
            yield from frames_of(with_geometry(pixels, layout, self.settings), self.settings)

    def states(self, frames: Iterable[Patches]) -> Tensor:
        """Return the frames' last hidden states end to end, merge unit by merge unit."""
        return torch.cat([self.engine.model.tower(batch)[0] for batch in self.engine.iter_batches(frames)])

    def by_rows(self, states: Tensor, grid: Grid) -> Tensor:
        """Reorder an item's states to [frames, rows, width], row by row after any class token."""
        lead, side = self.settings.tower.stem.leading_tokens, math.isqrt(self.settings.unit_rows)
        first, patches = states.unflatten(0, (grid.frames, -1)).tensor_split([lead], dim=1)
        pattern, cols = "t (row col dy dx) d -> t (row dy col dx) d", grid.cols // self.spatial_merge_size
        return torch.cat([first, rearrange(patches, pattern, col=cols, dy=side, dx=side)], dim=1)

    def states_by_rows(self, items: Iterable[Item]) -> Tensor:
        """Return the items' last hidden states end to end, row by row, in the model's type."""
        states = (self.by_rows(self.states(self.frames([item])), item[1]).flatten(0, 1) for item in items)
        return torch.cat([state.to(self.like) for state in states])

"""A tower and its projector as one module: patches in, embeddings out."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mtmd.config import Config
from mtmd.errors import MediaError
from mtmd.models.vision.features import Features, compute_features, patchify_images, resolve_layers
from mtmd.models.vision.vit import Tower
from mtmd.preprocess.batch import Batch, pack_frames
from mtmd.preprocess.patches import Patches, check_made_for, frames_of


class VisionModelOutput(NamedTuple):
    """The result of `forward`. Hidden states concatenate the items, each in the order of its `Patches`."""

    embeddings: list[Tensor]
    """[tokens, width] for each item, or [1, width] from a pooling projector."""
    last_hidden_state: Tensor
    """[patches, tower width], after the final norm if the tower has one."""
    hidden_states: tuple[Tensor, ...] | None
    """Each block's output, if requested."""


class VisionModel(nn.Module):
    """The definition of every family's model. On the meta device it gives the names and shapes of weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tower = Tower(config)
        self.projector = config.head.build(config)

    @property
    def gradient_checkpointing(self) -> bool:
        """Whether to keep only each block's input for the backward pass, which then runs the block again."""
        return self.tower.blocks.gradient_checkpointing

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enabled: bool) -> None:
        self.tower.blocks.gradient_checkpointing = enabled

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: object = None) -> None:
        """The method that transformers' trainers call. PEFT's wrapper forwards it too."""
        self.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.gradient_checkpointing = False

    def forward(self, items: Iterable[Patches], *, hidden_states: bool = False) -> VisionModelOutput:
        """Run all the items in one packed batch."""
        items = self._validate_items(items)
        batch = self._pack([frame for item in items for frame in frames_of(item, self.config)])
        head = self.config.head
        layer_indices = range(len(self.tower.blocks)) if hidden_states else head.tapped_blocks
        output, states = self.tower(batch, layer_indices)
        lengths = [sum(self.config.head_rows(item.layout)) for item in items]
        outputs = zip(self.project(batch, output, states).split(lengths), items, strict=True)
        embeddings = [head.join(self.projector, tokens, item.layout) for tokens, item in outputs]
        return VisionModelOutput(embeddings, output, tuple(states.values()) if hidden_states else None)

    def forward_features(self, pixel_values: Tensor, *, layers: Iterable[int] | None = None) -> Features:
        """Return the tower's output for normalised [batch, 3, height, width], with gradients."""
        batch = self._pack(list(patchify_images(pixel_values, self.config)))
        return compute_features(self.tower, [batch], resolve_layers(layers, self.config))

    def project(self, batch: Batch, output: Tensor, states: dict[int, Tensor], step: int = 2**31) -> Tensor:
        """Run the projector on the tower's output, in chunks of `step` output tokens."""
        if self.config.head.pools:
            return self.projector(output, batch.seq_lens)
        if self.config.head.reads_frames:
            return self.projector(output, [frame.layout.main for frame in batch.frames])
        inputs = output, *(states[index] for index in self.config.head.tapped_blocks)
        chunks = (batch.select_patch_tokens(x).split(step * self.config.unit_rows) for x in inputs)
        projected = [self.projector(*chunk) for chunk in zip(*chunks, strict=True)]
        return torch.cat(projected) if len(projected) > 1 else projected[0]

    def _pack(self, frames: list[Patches]) -> Batch:
        weight = next(self.tower.stem.parameters())
        return pack_frames(frames, self.config, weight.device, weight.dtype)

    def _validate_items(self, argument: Iterable[Patches]) -> list[Patches]:
        items = list(argument) if isinstance(argument, Iterable) else []
        if not items or not all(isinstance(item, Patches) for item in items):
            raise MediaError("a model takes a list of at least one Patches: [model.preprocess(media)]")
        for item in items:
            check_made_for(item, self.config)
        return items

"""The audio stems: two convolutions over time, which produce one token for every two mel frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config, Stem
from mtmd.devices import upload
from mtmd.layers.attention import Rotary, apply_rope
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import AfterBlock, Attend, Attention, Block, Stack
from mtmd.models.vision.stems import TimeConv
from mtmd.preprocess.batch import Batch
from mtmd.settings import build_setting_error


@dataclass(frozen=True, kw_only=True)
class AudioStem(Stem):
    """Whisper's stem, which adds position embeddings."""

    mel_bins: int
    sound_positions: int | None = None

    def build(self, config: Config) -> nn.Module:
        return AudioEmbed(self, config.tower.width)


class AudioEmbed(nn.Module):
    def __init__(self, stem: AudioStem, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = TimeConv(stem.mel_bins, width, 3), TimeConv(width, width, 3)
        position_count = stem.sound_positions
        self.positions = nn.Parameter(torch.zeros(position_count, width)) if position_count else None

    def forward(self, batch: Batch) -> Tensor:
        windows = []
        for window, length in zip(batch.frames, batch.seq_lens, strict=True):
            x = upload(window.pixels[: 2 * length + 1], batch.positions.device).to(batch.dtype)
            for conv, stride in ((self.conv1, 1), (self.conv2, 2)):
                x = functional.gelu(conv(functional.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride)))
            windows.append(x[:length] if self.positions is None else x[:length] + self.positions[:length])
        return torch.cat(windows)


@dataclass(frozen=True, kw_only=True)
class CausalAudioStem(AudioStem):
    """MiMo's stem, whose blocks are causal."""

    looks_back: int
    """The number of earlier tokens that a token sees in a sliding-window block."""
    windowed_blocks: tuple[int, ...]
    skip_from: int = field(metadata={"min": 0})
    """The block whose output is added to the last one's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.windowed_blocks, tuple):
            raise build_setting_error("windowed_blocks", "a list of block indices", self.windowed_blocks)

    def stack(self, config: Config) -> Stack:
        if self.skip_from >= len(config.tower.modes):
            raise build_setting_error("skip_from", "the index of a block", self.skip_from)
        blocks = CausalStack(Block(config.tower.block(mode)) for mode in config.tower.modes)
        blocks.stem = self
        return blocks


class CausalStack(Stack):
    """The kernels' attention is bidirectional, so these blocks use their own."""

    stem: CausalAudioStem

    def forward(
        self,
        x: Tensor,
        block_metadata: Mapping[int, AttentionMetadata],
        rotary: Any,
        after_block: AfterBlock | None = None,
    ) -> Tensor:
        for index, metadata in block_metadata.items():
            window = self.stem.looks_back if index in self.stem.windowed_blocks else None
            attend: Attend = partial(_attend_causally, metadata.seq_lens, window, rotary)
            x = self[index](x, attend)
            x = after_block(index, x) if after_block else x
            if index == self.stem.skip_from:
                skip_output = x
        return x + skip_output


def _attend_causally(
    seq_lens: tuple[int, ...], window: int | None, rotary: Rotary, layer: Attention, x: Tensor
) -> Tensor:
    q, k, v = layer.project_qkv(x)
    q, k = apply_rope(q, rotary), apply_rope(k, rotary)
    parts = (rearrange(tensor, "n head d -> 1 head n d") for tensor in (q, k, v))
    outputs = []
    for q, k, v in zip(*(part.split(seq_lens, dim=2) for part in parts), strict=True):
        length = q.shape[2]
        mask = None if window is None else x.new_ones(length, length, dtype=torch.bool).tril().triu(-window)
        outputs.append(functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None))
    return rearrange(torch.cat(outputs, dim=2), "1 head n d -> n (head d)")

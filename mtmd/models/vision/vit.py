"""The ViT that every family shares: a stem, a stack of blocks and a final norm.

Frames are packed end to end, so every activation is [patches, width], with no batch axis.
"""

from collections.abc import Callable, Collection

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from mtmd.config import Config
from mtmd.layers.blocks import build_norm
from mtmd.preprocess.batch import Batch


class Tower(nn.Module):
    """The vision transformer. Patches keep one order, and each block's metadata has its permutation."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        tower = config.tower
        self.stem = tower.stem.build(config)
        self.blocks = tower.stem.stack(config)
        self.merger = None if tower.merge_after is None else WindowMerger(config)
        self.norm = build_norm(tower) if tower.final_norm else nn.Identity()

    def forward(
        self, batch: Batch, layer_indices: Collection[int] = (), on_block: Callable[[], object] = lambda: None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the last hidden state, and the outputs of the blocks in `layer_indices`."""
        x, rotary, hidden_states = self.stem(batch), batch.compute_rotary(), {}

        def after_block(index: int, x: Tensor) -> Tensor:
            on_block()
            if index not in layer_indices:
                return x
            hidden_states[index] = x
            return x.clone()  # the runner's blocks work in place

        for stage, block_metadata in enumerate(batch.get_stage_metadata()):
            if stage and self.merger:
                x = self.merger(x)
            x = self.blocks(x, block_metadata, rotary, after_block)
        return self.norm(x), hidden_states


class WindowMerger(nn.Module):
    """The merge inside MiniCPM-V's tower: self-attention in each 2 x 2 window, which becomes one token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        tower, self.windows_per_side = config.tower, config.preprocessing.merge_size // 2
        self.heads = tower.heads
        self.norm1 = nn.LayerNorm(tower.width, tower.eps)
        self.qkv = nn.Linear(tower.width, 3 * tower.width)
        self.proj = nn.Linear(tower.width, tower.width)
        self.norm2 = nn.LayerNorm(4 * tower.width, tower.eps)
        self.up = nn.Linear(4 * tower.width, 4 * tower.ffn_width)
        self.act = nn.GELU("tanh")
        self.down = nn.Linear(4 * tower.ffn_width, tower.width)

    def forward(self, x: Tensor) -> Tensor:
        side = self.windows_per_side
        x = rearrange(x, "(unit row y col x) d -> (unit row col y x) d", row=side, col=side, y=2, x=2)
        pattern = "(w n) (part head d) -> part w head n d"
        q, k, v = rearrange(self.qkv(self.norm1(x)), pattern, n=4, part=3, head=self.heads)
        attended = rearrange(functional.scaled_dot_product_attention(q, k, v), "w head n d -> (w n) (head d)")
        windows = (x + self.proj(attended)).unflatten(0, (-1, 4))
        return windows.mean(1) + self.down(self.act(self.up(self.norm2(windows.flatten(1)))))

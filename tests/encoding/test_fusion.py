"""The runner fuses only blocks whose settings it fully supports, and ignores no setting of the others."""

from dataclasses import dataclass, fields, replace
from typing import get_args

import pytest
import torch

from mtmd.encoding.packer import WeightPacker
from mtmd.encoding.runner import FusedBlock, FusedStack, UnfusedBlock, inference_context
from mtmd.kernels.reference import ReferenceKernels
from mtmd.layers.attention import Rotary
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Block, Stack
from mtmd.layers.config import Activation, BlockConfig, NormKind
from tests.support import relative_error

CPU = torch.device("cpu")
BASE_CONFIG = BlockConfig(
    width=24, ffn_width=40, heads=4, kv_heads=2, head_size=8, norm="rms", eps=1e-6, activation="swiglu"
)
CHANGES = [
    *({field.name: not field.default} for field in fields(BlockConfig) if field.type is bool),
    *({"activation": name} for name in get_args(Activation)),
    *({"norm": name} for name in get_args(NormKind)),
]


def check_block(block):
    """Assert that `FusedStack` matches the block's `forward`, and return the block type that it chose."""
    torch.manual_seed(0)
    stack = Stack([block])
    for name, parameter in stack.named_parameters():
        bound = {"min": -1, "max": 1}.get(name[-3:], 0)
        parameter.data = bound + 0.2 * torch.randn(parameter.shape)
    fused_stack = FusedStack(stack, WeightPacker(stack, stack.state_dict().get, ReferenceKernels(CPU), {}))
    x, angles = torch.randn(500, 24), torch.randn(500, 4)
    args = (
        {0: replace(AttentionMetadata.full([450, 50], CPU), window_radius=9)},
        Rotary(angles.cos(), angles.sin()),
    )
    with inference_context(CPU):
        assert relative_error(fused_stack(x.clone(), *args), stack(x, *args)) < 1e-5
    return type(fused_stack.blocks[0])


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_runner_honours_every_option(change):
    check_block(Block(replace(BASE_CONFIG, **change)))


def test_only_fully_supported_blocks_are_fused():
    @dataclass(frozen=True, kw_only=True)
    class Damped(BlockConfig):
        damping: float = 0.5

    class Parallel(Block):
        def add_branches(self, x, attention_output):
            return x + attention_output + self.mlp(self.norm2(x))

    damped = Block(Damped(**vars(BASE_CONFIG)))
    damped.mlp.register_forward_hook(lambda _, __, y: y * damped.config.damping)
    assert check_block(Block(BASE_CONFIG)) is FusedBlock
    assert check_block(damped) is UnfusedBlock
    assert check_block(Parallel(BASE_CONFIG)) is UnfusedBlock

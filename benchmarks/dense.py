"""What a direct port to PyTorch does: unpacked weights, repeated keys and an N x N mask."""

from weakref import WeakKeyDictionary

import torch
from einops import rearrange, repeat

from mtmd.kernels.reference import build_dense_mask
from mtmd.kernels.selection import select_float_dtype
from mtmd.kernels.torch_attention import split_with_rope
from mtmd.kernels.torch_kernels import TorchKernels


class DenseKernels(TorchKernels):
    def __init__(self, device):
        super().__init__(device, select_float_dtype("auto", device), private_operators=False)
        self.masks = WeakKeyDictionary()

    def attend(self, qkv, heads, reach, rotary, sinks, out):
        q, k, v = (rearrange(x, "n head d -> 1 head n d") for x in split_with_rope(qkv, heads, rotary))
        k, v = (repeat(x, "1 head n d -> 1 (head group) n d", group=heads.group_size) for x in (k, v))
        if reach.window_radius is not None and reach not in self.masks:
            self.masks[reach] = torch.where(build_dense_mask(reach), 0.0, -torch.inf).to(q.dtype)
        attended, logsumexp = _attention(q, k, v, self.masks.get(reach))
        if sinks is not None:
            attended *= torch.sigmoid(logsumexp - sinks[:, None])[..., None]
        return out.copy_(rearrange(attended, "1 head n d -> n (head d)"))


def _attention(q, k, v, mask):
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    if mask is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v), None
    bias = mask.expand(*q.shape[:2], -1, -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[:2]

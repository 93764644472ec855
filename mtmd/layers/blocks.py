"""Pre-norm transformer blocks. Sequences are packed, so an activation is [tokens, width]."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtmd.layers.attention import Rotary, UpdateCache, apply_rope, attention
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.config import BlockConfig, NormKind

Attend = Callable[["Attention", Tensor], Tensor]
"""The only step of a block that mixes tokens: maps a layer and its input to [tokens, heads * head size]."""

AfterBlock = Callable[[int, Tensor], Tensor]
"""Maps a block's index and output to the next block's input."""


class Stack(nn.ModuleList):
    """A transformer's blocks."""

    gradient_checkpointing = False

    def forward(
        self,
        x: Tensor,
        block_metadata: Mapping[int, AttentionMetadata],
        rotary: Rotary | None,
        after_block: AfterBlock | None = None,
    ) -> Tensor:
        """Run the blocks whose indices are keys of `block_metadata`."""
        for index, metadata in block_metadata.items():
            block, attend = self[index], self.attend(metadata, rotary)
            if self.gradient_checkpointing:
                x = checkpoint(block, x, attend, use_reentrant=False)
            else:
                x = block(x, attend)
            x = after_block(index, x) if after_block else x
        return x

    def attend(self, metadata: AttentionMetadata, rotary: Rotary | None) -> Attend:
        return partial(self_attention, metadata, rotary)


class Block(nn.Module):
    """Attention and then an MLP, each after a norm and added to its input."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.norm1 = build_norm(config)
        self.attn = Attention(config)
        self.scale1 = _build_branch_scale(config)
        self.norm2 = build_norm(config)
        self.mlp = Mlp(config)
        self.scale2 = _build_branch_scale(config)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        """A subclass overrides the two halves, since the encoder's runner calls them separately."""
        return self.add_branches(x, self.attn(self.norm1(x), attend))

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the part of the block before attention, which treats each token alone."""
        return self.attn.project_qkv(self.norm1(x))

    def add_branches(self, x: Tensor, attention_output: Tensor) -> Tensor:
        """Run the part after attention, which treats each token alone: both residual sums and the MLP."""
        x = x + self.scale1(attention_output)
        return x + self.scale2(self.mlp(self.norm2(x)))


class Attention(nn.Module):
    """The weights of grouped-query attention (GQA), with fused QKV."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.heads, self.head_size = (config.heads, config.kv_heads, config.kv_heads), config.head_size
        self.qkv: nn.Module
        if config.clamps:  # Q, K and V each have their own bounds
            widths = (count * config.head_size for count in self.heads)
            layers = (_make_linear(config, config.width, width, bias=config.qkv_bias) for width in widths)
            self.qkv = ConcatLinear(layers)
        else:
            self.qkv = nn.Linear(config.width, config.qkv_width, bias=config.qkv_bias)
        self.q_bias, self.v_bias = (
            nn.Parameter(torch.zeros(count * config.head_size)) if config.query_value_bias else None
            for count in self.heads[::2]
        )
        self.q_norm = build_norm(config, config.head_size) if config.qk_norm else nn.Identity()
        self.k_norm = build_norm(config, config.head_size) if config.qk_norm else nn.Identity()
        self.v_norm = nn.RMSNorm(config.head_size, config.eps, False) if config.value_norm else nn.Identity()
        self.scales_logits = config.scales_logits
        self.sinks = nn.Parameter(torch.zeros(config.heads)) if config.sinks else None
        self.proj = _make_linear(config, config.heads * config.head_size, config.width, bias=config.proj_bias)
        expose_clamped_linears(self)

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values before RoPE, each as [tokens, heads, head size]."""
        q, k, v = rearrange(self.qkv(x), "n (head d) -> n head d", d=self.head_size).split(self.heads, dim=1)
        if self.q_bias is not None and self.v_bias is not None:
            q = q + self.q_bias.view(q.shape[1:]).to(q.dtype)
            v = v + self.v_bias.view(v.shape[1:]).to(v.dtype)
        q, k, v = self.q_norm(q), self.k_norm(k), self.v_norm(v)
        return q if self.scales_logits else q * self.head_size**0.5, k, v

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        return self.proj(attend(self, x))


def self_attention(
    metadata: AttentionMetadata,
    rotary: Rotary | None,
    layer: Attention,
    x: Tensor,
    cache: UpdateCache | None = None,
) -> Tensor:
    """The default `Attend`, once `metadata` and `rotary` are bound."""
    q, k, v = layer.project_qkv(x)
    if rotary is not None:
        q, k = apply_rope(q, rotary), apply_rope(k, rotary)
    return attention(q, k, v, metadata, layer.sinks, cache).flatten(1)


class Mlp(nn.Module):
    """The feed-forward network: SwiGLU or GeGLU, or two layers with a GELU between."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        is_gated, bias = "glu" in config.activation, config.mlp_bias
        self.gate = _make_linear(config, config.width, config.ffn_width, bias=bias) if is_gated else None
        self.up = _make_linear(config, config.width, config.ffn_width, bias=bias)
        self.act = _ACTIVATIONS[config.activation]()
        self.down = _make_linear(config, config.ffn_width, config.width, bias=bias)
        expose_clamped_linears(self)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.act(self.up(x)) if self.gate is None else self.act(self.gate(x)) * self.up(x)
        return self.down(hidden)


class QuickGelu(nn.Module):
    """CLIP's approximation of GELU."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "swiglu": nn.SiLU,
    "geglu": partial(nn.GELU, "tanh"),
    "geglu_exact": nn.GELU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "quick_gelu": QuickGelu,
}


class LayerScale(nn.Module):
    """A learned factor for each channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class RMSNorm(nn.RMSNorm):
    """PyTorch's RMSNorm, with an optional bias."""

    def __init__(self, width: int, eps: float, *, bias: bool) -> None:
        super().__init__(width, eps)
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        normed = super().forward(x.to(self.weight.dtype))  # under autocast the two may differ
        return normed if self.bias is None else normed + self.bias


def create_norm(kind: NormKind, width: int, eps: float, *, bias: bool) -> nn.LayerNorm | RMSNorm:
    return (nn.LayerNorm if kind == "layer" else RMSNorm)(width, eps, bias=bias)


def build_norm(config: BlockConfig, width: int | None = None) -> nn.LayerNorm | RMSNorm:
    return create_norm(config.norm, width or config.width, config.eps, bias=config.norm == "layer")


def _make_linear(config: BlockConfig, in_features: int, out_features: int, *, bias: bool) -> nn.Module:
    layer = nn.Linear(in_features, out_features, bias=bias)
    return Clamped(layer) if config.clamps else layer


def _build_branch_scale(config: BlockConfig) -> nn.Module:
    """Return the module that scales a branch before the residual sum: a norm, layer scale or identity."""
    if config.post_norms:
        return build_norm(config)
    return LayerScale(config.width) if config.layer_scale else nn.Identity()


class Clamped(nn.Module):
    """Gemma 4's linear layer with clamped input and output. The bounds are loaded, and not trained."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear: nn.Module = linear
        self.input_min, self.input_max, self.output_min, self.output_max = (
            nn.Parameter(torch.full((1,), bound), requires_grad=False)
            for bound in (-torch.inf, torch.inf) * 2
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.clamp(self.input_min, self.input_max)).clamp(self.output_min, self.output_max)


class ConcatLinear(nn.ModuleList):
    """Linear layers over one input, whose outputs are concatenated like a fused layer's."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], dim=-1)


def expose_clamped_linears(parent: nn.Module) -> None:
    """Give each clamped layer's name to its `Linear`: `proj` becomes `proj_clamped.linear.proj`.

    PEFT matches a layer by its name's suffix, and wraps only a `Linear`. Inside the clamps, an adapter also
    merges exactly. `parent.proj` stays the whole layer, as a plain attribute.
    """
    for name, layer in list(parent.named_children()):
        if clamped_layers := [module for module in layer.modules() if isinstance(module, Clamped)]:
            for module in clamped_layers:
                module.linear = nn.Sequential(OrderedDict({name: module.linear}))
            delattr(parent, name)
            parent.add_module(f"{name}_clamped", layer)
            vars(parent)[name] = layer

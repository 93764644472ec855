"""The configuration of a transformer block."""

from dataclasses import dataclass
from typing import Literal

NormKind = Literal["rms", "layer"]
Activation = Literal["swiglu", "geglu", "geglu_exact", "gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """A block's sizes and options. The default of a new option must preserve existing behaviour."""

    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm: NormKind
    eps: float
    activation: Activation

    qkv_bias: bool = True
    query_value_bias: bool = False
    """Replaces `qkv_bias` if the keys have no bias."""
    proj_bias: bool = True
    mlp_bias: bool = True
    sinks: bool = False
    """A learned logit for each head, which joins the softmax of sliding-window attention."""
    qk_norm: bool = False
    """A norm on each head's queries and keys, before RoPE."""
    value_norm: bool = False
    """An RMSNorm without weights on each head's values."""
    scales_logits: bool = True
    """Whether attention divides by the square root of the head size."""
    post_norms: bool = False
    """A norm after attention and after the MLP too, before the residual sum."""
    layer_scale: bool = False
    clamps: bool = False
    """Stored bounds on the input and the output of each linear layer."""

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

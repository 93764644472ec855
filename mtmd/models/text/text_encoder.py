"""The text transformer of a CLIP or a SigLIP, in float32."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.errors import CheckpointError
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.layers.blocks import Block, ConcatLinear, build_norm, self_attention
from mtmd.layers.config import Activation, BlockConfig
from mtmd.layers.meta_device import init_empty_weights
from mtmd.models.families.family import TextEncoderSpec
from mtmd.models.text.config import MAX_LAYERS

_TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_LAYER = "text_model.encoder.layers.{}"
_MAPPINGS = {
    "tokens": TensorMapping(_TOKEN_TABLE),
    "positions": TensorMapping("text_model.embeddings.position_embedding.weight"),
    "blocks.{}.norm1": TensorMapping(f"{_LAYER}.layer_norm1"),
    "blocks.{}.attn.qkv.0": TensorMapping(f"{_LAYER}.self_attn.q_proj"),
    "blocks.{}.attn.qkv.1": TensorMapping(f"{_LAYER}.self_attn.k_proj"),
    "blocks.{}.attn.qkv.2": TensorMapping(f"{_LAYER}.self_attn.v_proj"),
    "blocks.{}.attn.proj": TensorMapping(f"{_LAYER}.self_attn.out_proj"),
    "blocks.{}.norm2": TensorMapping(f"{_LAYER}.layer_norm2"),
    "blocks.{}.mlp.up": TensorMapping(f"{_LAYER}.mlp.fc1"),
    "blocks.{}.mlp.down": TensorMapping(f"{_LAYER}.mlp.fc2"),
    "norm": TensorMapping("text_model.final_layer_norm"),
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class TextEncoder(nn.Module):
    """Its weights are memory-mapped, so a text reads only its own rows of the token embedding table."""

    def __init__(
        self, repository: Repository, rule: TextEncoderSpec, out_width: int, device: torch.device
    ) -> None:
        super().__init__()
        checkpoint = SafetensorsCheckpoint(repository, rule.prefixes, mapped=True)
        tree = checkpoint.settings.tree or {}
        text_config = tree.get("text_config_dict") or tree.get("text_config") or {}
        settings = Settings({**rule.defaults, **text_config})
        config = _parse_block_config(settings)
        num_layers = settings.get_count("num_hidden_layers", max_value=MAX_LAYERS)
        self.max_length, self._is_causal = settings.get_count("max_position_embeddings"), rule.is_causal
        with init_empty_weights():
            self.positions = nn.Parameter(torch.empty(self.max_length, config.width))
            self.blocks = nn.ModuleList(_build_block(config) for _ in range(num_layers))
            self.norm = build_norm(config)
            self.head = nn.Linear(config.width, out_width, bias=rule.head_bias)

        weight_map = WeightMap(_MAPPINGS | {"head": TensorMapping(rule.head)})
        shapes = {name: tuple(parameter.shape) for name, parameter in self.named_parameters()}
        table_shape = *checkpoint.get_shape(_TOKEN_TABLE)[:1], config.width
        extra_layer = [name for name in checkpoint.names if name.startswith(f"{_LAYER.format(num_layers)}.")]
        weight_map.validate(checkpoint, {"tokens": table_shape} | shapes, extra_layer)
        read = partial(weight_map.read, checkpoint)
        self._token_table = read("tokens", table_shape)  # stays on the CPU, in its stored dtype
        weights = {name: read(name, shape).to(device, torch.float32) for name, shape in shapes.items()}
        self.load_state_dict(weights, assign=True)

    def forward(self, token_ids: Tensor, pooled_indices: list[int]) -> Tensor:
        """Return one vector per text of `token_ids` [batch, length], from its token in `pooled_indices`."""
        if token_ids.max() >= len(self._token_table):
            raise CheckpointError("the tokenizer has more tokens than the text tower")
        batch_size, length = token_ids.shape
        x = (self._token_table[token_ids].to(self.positions) + self.positions[:length]).flatten(0, 1)
        metadata = AttentionMetadata.full([length] * batch_size, x.device, is_causal=self._is_causal)
        for block in self.blocks:
            x = block(x, partial(self_attention, metadata, None))
        pooled = x.view(batch_size, length, -1)[range(batch_size), pooled_indices]
        return cast(Tensor, self.head(self.norm(pooled)))


def _parse_block_config(settings: Settings) -> BlockConfig:
    width, heads = settings.get_count("hidden_size"), settings.get_count("num_attention_heads")
    activation, eps = str(settings.get("hidden_act")), settings.get("layer_norm_eps")
    if width % heads:
        raise CheckpointError(f"the text tower's hidden_size={width} is not a multiple of its {heads} heads")
    if activation not in _ACTIVATIONS:
        raise CheckpointError(f"the text tower's hidden_act {activation!r:.40} is not supported")
    if type(eps) not in (int, float) or not 0 <= eps < 1:
        raise CheckpointError(f"the text tower's layer_norm_eps must be from 0 to 1, not {eps!r:.40}")
    return BlockConfig(
        width=width,
        ffn_width=settings.get_count("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        norm="layer",
        eps=eps,
        activation=_ACTIVATIONS[activation],
    )


def _build_block(config: BlockConfig) -> Block:
    """Keep Q, K and V as three layers, since fusing them would copy the memory-mapped weights."""
    block = Block(config)
    block.attn.qkv = ConcatLinear(nn.Linear(config.width, config.width) for _ in "qkv")
    return block

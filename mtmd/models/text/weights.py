"""A decoder's weights in a transformers checkpoint, which may also contain a vision tower."""

import re

from torch import Tensor

from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import FLOAT_TYPES, SafetensorsCheckpoint
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.errors import CheckpointError
from mtmd.layers.config import BlockConfig
from mtmd.layers.meta_device import init_empty_weights
from mtmd.models.text.causal_lm import Decoder
from mtmd.models.text.config import DecoderConfig, Multipliers

NON_WEIGHT_NAME_PARTS = "rotary_emb.", ".k_scale", ".v_scale", ".kv_scale", ".masked_bias", "._extra_state"
_TABLE_NAME = re.compile(r"((?:model\.)?(?:(?:text|language)_model\.)?(?:model\.)?)embed_tokens\.weight")
_HEAD_NAME = re.compile(r"(?:(?:model\.)?language_model\.)?lm_head\.weight")


class DecoderWeights:
    """Reads a `Decoder`'s parameters by name. The constructor validates every header and reads no weight."""

    def __init__(self, repository: Repository, config: DecoderConfig) -> None:
        checkpoint = SafetensorsCheckpoint(repository)
        self._repository, self._checkpoint, self.config = repository, checkpoint, config
        table_match = next(filter(None, map(_TABLE_NAME.fullmatch, checkpoint.names)), None)
        prefix = table_match[1] if table_match else "model."
        default_head_name = f"{prefix}embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
        head_name = next(filter(_HEAD_NAME.fullmatch, checkpoint.names), default_head_name)
        self._weight_map = _build_weight_map(config.block, prefix, head_name)
        with init_empty_weights():
            self.skeleton = Decoder(config)
        self.shapes = {name: tuple(value.shape) for name, value in self.skeleton.named_parameters()}

        head_shape = self.shapes["head.weight"]
        roots = [prefix + root for root in ("layers.", "norm.", "embed_tokens.")]
        roots.append(head_name.removesuffix("weight"))
        owned_names = [name for name in checkpoint.names if name.startswith(tuple(roots))]
        for name in (name for name in owned_names if name.endswith(".weight")):
            if (dtype := checkpoint.get_stored_dtype(name)) not in FLOAT_TYPES:
                raise CheckpointError(f"the tensor {name} is {dtype}, and config.json names no quantisation")
        used_names = self._weight_map.validate(checkpoint, {"table": head_shape} | self.shapes, owned_names)
        dtypes = set(map(checkpoint.get_stored_dtype, used_names))
        self.are_bfloat16 = config.multipliers == Multipliers() and dtypes == {"BF16"}
        mapped = SafetensorsCheckpoint(repository, mapped=True)
        self.table = self._weight_map.read(mapped, "table", head_shape)
        self.head = self._weight_map.read(mapped, "head.weight", head_shape)

    def map_head(self) -> Tensor:
        """Return the LM head in a new memory mapping, whose pages are released with the tensor."""
        mapped = SafetensorsCheckpoint(self._repository, mapped=True)
        return self._weight_map.read(mapped, "head.weight", self.shapes["head.weight"])

    def read(self, name: str) -> Tensor:
        """Return the parameter `name`, with Granite's multiplier for its layer folded in."""
        tensor = self._weight_map.read(self._checkpoint, name, self.shapes[name])
        multipliers, block, layer = self.config.multipliers, self.config.block, name.split(".")[-2]
        factors = {"qkv": multipliers.queries, "norm": multipliers.logits}
        factors |= dict.fromkeys(("proj", "down"), multipliers.residual)
        if (factor := factors.get(layer, 1)) != 1:
            tensor = tensor.float()
            tensor[: block.heads * block.head_size if layer == "qkv" else None] *= factor
        return tensor


def _build_weight_map(block: BlockConfig, prefix: str, head_name: str) -> WeightMap:
    layer = f"{prefix}layers.{{}}"
    mappings = {
        "table": TensorMapping(f"{prefix}embed_tokens.weight"),
        "blocks.{}.norm1": TensorMapping(f"{layer}.input_layernorm"),
        "blocks.{}.attn.qkv": TensorMapping(
            tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv"),
            proportions=(block.heads, block.kv_heads, block.kv_heads),
        ),
        "blocks.{}.attn.q_norm": TensorMapping(f"{layer}.self_attn.q_norm"),
        "blocks.{}.attn.k_norm": TensorMapping(f"{layer}.self_attn.k_norm"),
        "blocks.{}.attn.proj": TensorMapping(f"{layer}.self_attn.o_proj"),
        "blocks.{}.norm2": TensorMapping(f"{layer}.post_attention_layernorm"),
        "blocks.{}.mlp.gate": TensorMapping(f"{layer}.mlp.gate_proj"),
        "blocks.{}.mlp.up": TensorMapping(f"{layer}.mlp.up_proj"),
        "blocks.{}.mlp.down": TensorMapping(f"{layer}.mlp.down_proj"),
        "norm": TensorMapping(f"{prefix}norm"),
        "head.weight": TensorMapping(head_name),
    }
    return WeightMap(mappings, ignored=NON_WEIGHT_NAME_PARTS)

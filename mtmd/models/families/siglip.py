"""SigLIP, and the fixed-resolution SigLIP 2 models: a ViT with attention pooling."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import clip
from mtmd.models.families.common import HALF_STATISTICS
from mtmd.models.families.family import RetrievalFamily, TextEncoderSpec
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.fixed import Square
from mtmd.projectors.pooling import AttentionPoolHead, MeanHead

_HEAD = "vision_model.head"


def map_tower_tensors(root: str) -> dict[str, TensorMapping]:
    name = f"{root}.embeddings.position_embedding.weight"
    return clip.map_block_tensors(root) | {
        "tower.stem.positions": TensorMapping(name, "v.position_embd.weight", flat=("safetensors", "gguf")),
        "tower.norm": TensorMapping(f"{root}.post_layernorm", "v.post_ln"),
    }


TENSORS = map_tower_tensors("vision_model") | {
    "projector.probe": TensorMapping(f"{_HEAD}.probe", einops_pattern="1 d -> 1 1 d"),
    **{
        f"projector.{part}.{kind}": TensorMapping(f"{_HEAD}.attention.in_proj_{kind}", chunk=(index, 3))
        for index, part in enumerate("qkv")
        for kind in ("weight", "bias")
    },
    "projector.proj": TensorMapping(f"{_HEAD}.attention.out_proj"),
    "projector.norm": TensorMapping(f"{_HEAD}.layernorm"),
    "projector.mlp.up": TensorMapping(f"{_HEAD}.mlp.fc1"),
    "projector.mlp.down": TensorMapping(f"{_HEAD}.mlp.fc2"),
}


def read_square(s: SettingsReader) -> Square:
    side = clip.read_square_side(s.settings, "size", 224)
    if clip.read_square_side(s.settings, "crop_size", side) != side:
        s.settings.require_value("preprocessor.do_center_crop", False)
    return Square(side=side)


TOWER = SettingsTable(
    clip.VIT,
    defaults={"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", **HALF_STATISTICS},
    supported={"vision_config.hidden_act": "gelu_pytorch_tanh"},
    activation="gelu_tanh",
    patch_bias=True,
    final_norm=True,
)
SETTINGS = SettingsTable(
    TOWER,
    clip.RETRIEVAL,
    supported={"vision_config.hidden_act": None, "preprocessor.do_resize": True},
    tensors=WeightMap(TENSORS, ignored=("position_ids",), aliases=clip.STANDALONE_ALIASES),
    sizing=read_square,
    has_head=Setting("vision_config.vision_use_head", default=True),
    head=lambda s: s.build_part(AttentionPoolHead if s["has_head"] else MeanHead),
    out_width=lambda s: s["width"],
)
TEXT = TextEncoderSpec(
    defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 64,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    },
    head="text_model.head",
    head_bias=True,
    prefixes=("text_model.",),
    is_causal=False,
)

FAMILY = RetrievalFamily(
    name="siglip",
    model_types=("siglip",),
    settings=SETTINGS,
    prefixes=("vision_model.",),
    text=TEXT,
)

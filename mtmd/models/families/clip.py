"""OpenAI's CLIP: the class token, projected into a causal text encoder's space. SigLIP shares its names."""

from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.errors import CheckpointError
from mtmd.models.families.common import COMMON
from mtmd.models.families.family import RetrievalFamily, TextEncoderSpec
from mtmd.models.families.settings_table import Setting, SettingsTable, is_vision_only
from mtmd.models.vision.stems import TableStem
from mtmd.preprocess.fixed import CentreCrop, SpreadFrames, Square
from mtmd.projectors.pooling import ClassTokenHead

STANDALONE_ALIASES = (("vision_model.", ""),)
"""The tensor name aliases for a checkpoint that has only the vision model."""
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def map_block_tensors(root: str) -> dict[str, TensorMapping]:
    """Map the patch embedding and the blocks of a CLIP or SigLIP tower whose names start with `root`."""
    layer = f"{root}.encoder.layers.{{}}"
    return {
        "tower.stem.conv": TensorMapping(f"{root}.embeddings.patch_embedding", "v.patch_embd"),
        "tower.blocks.{}.norm1": TensorMapping(f"{layer}.layer_norm1", "v.blk.{}.ln1"),
        "tower.blocks.{}.attn.qkv": TensorMapping(
            tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv"), SPLIT_QKV
        ),
        "tower.blocks.{}.attn.proj": TensorMapping(f"{layer}.self_attn.out_proj", "v.blk.{}.attn_out"),
        "tower.blocks.{}.norm2": TensorMapping(f"{layer}.layer_norm2", "v.blk.{}.ln2"),
        "tower.blocks.{}.mlp.up": TensorMapping(f"{layer}.mlp.fc1", "v.blk.{}.ffn_up"),
        "tower.blocks.{}.mlp.down": TensorMapping(f"{layer}.mlp.fc2", "v.blk.{}.ffn_down"),
    }


def map_tower_tensors(root: str) -> dict[str, TensorMapping]:
    return map_block_tensors(root) | {
        "tower.stem.positions": TensorMapping(
            f"{root}.embeddings.position_embedding.weight", "v.position_embd.weight"
        ),
        "tower.stem.class_token": TensorMapping(
            f"{root}.embeddings.class_embedding", "v.class_embd", flat=("safetensors", "gguf")
        ),
        "tower.stem.norm": TensorMapping(f"{root}.pre_layrnorm", "v.pre_ln"),
    }


_WEIGHTS = WeightMap(
    map_tower_tensors("vision_model")
    | {
        "projector.norm": TensorMapping("vision_model.post_layernorm"),
        "projector.down": TensorMapping("visual_projection"),
    },
    ignored=("position_ids",),
    aliases=STANDALONE_ALIASES,
)


def read_square_side(settings: Settings, name: str, default: int) -> int:
    """Read the image processor's square size `name`, which early files store as a single integer."""
    side = settings.get_count(f"preprocessor.{name}.height", f"preprocessor.{name}", default=default)
    settings.require_value(f"preprocessor.{name}.width", side)
    return side


def read_crop(settings: Settings, default: int = 224) -> Square:
    settings.require_value("preprocessor.do_resize", True)
    settings.require_value("preprocessor.use_square_size", False)
    do_center_crop = settings.get("preprocessor.do_center_crop", default=True)
    if "preprocessor.size.height" in settings.values:
        side = read_square_side(settings, "size", default)
        if do_center_crop and read_square_side(settings, "crop_size", default) != side:
            raise CheckpointError("a crop_size that differs from size.height and size.width is not supported")
        return Square(side=side)
    settings.require_value("preprocessor.do_center_crop", True)
    shortest_edge = settings.get_count(
        "preprocessor.size.shortest_edge", "preprocessor.size", default=default
    )
    return CentreCrop(shortest_edge=shortest_edge, side=read_square_side(settings, "crop_size", default))


# The settings shared by CLIP, SigLIP, DINOv2 and InternViT.
VIT = SettingsTable(
    COMMON,
    defaults={"depth": 12, "width": 768, "ffn_width": 3072, "heads": 12},
    image_size=Setting("vision_config.image_size", default=224),
    stem=TableStem,
    position_table=lambda s: s["image_size"] // s["patch_size"],
    norm="layer",
    eps=Setting("vision_config.layer_norm_eps", default=1e-6),
    hidden_act=Setting("vision_config.hidden_act"),
)
TOWER = SettingsTable(
    VIT, defaults={"patch_size": 32, "hidden_act": "quick_gelu", "eps": 1e-5}, class_token=True, pre_norm=True
)
RETRIEVAL = SettingsTable(
    merge_size=1,
    video=SpreadFrames,
    ffn_width=lambda s: s.get_stored("ffn_width"),
    activation=lambda s: _ACTIVATIONS.get(str(s["hidden_act"]), s["hidden_act"]),
)
SETTINGS = SettingsTable(
    TOWER,
    RETRIEVAL,
    sizing=lambda s: read_crop(s.settings),
    head=ClassTokenHead,
    tensors=_WEIGHTS,
    out_width=Setting("projection_dim", default=512, only_if="projects", otherwise=lambda s: s["width"]),
    projects=lambda s: not is_vision_only(s.settings) or s.has_tensor("projector.down.weight"),
    norms_token=lambda s: not s["projects"],
)

FAMILY = RetrievalFamily(
    name="clip",
    model_types=("clip",),
    settings=SETTINGS,
    prefixes=("vision_model.", "visual_projection."),
    text=TextEncoderSpec(
        defaults={
            "hidden_size": 512,
            "intermediate_size": 2048,
            "num_hidden_layers": 12,
            "num_attention_heads": 8,
            "max_position_embeddings": 77,
            "hidden_act": "quick_gelu",
            "layer_norm_eps": 1e-5,
        },
        head="text_projection",
        head_bias=False,
        prefixes=("text_model.", "text_projection."),
        is_causal=True,
    ),
)

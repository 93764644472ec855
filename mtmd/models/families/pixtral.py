"""Pixtral and Mistral 3: a norm before the blocks, alternating frequencies, and a token after each row."""

import torch
from einops import rearrange

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.layers.vision_rope import AlternatingRope
from mtmd.models.families.common import COMMON, IMAGE_SIZE, LONGEST_EDGE, MERGE_SIZE
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.stretch import WithinEdge
from mtmd.projectors.mlp import MlpHead
from mtmd.types import Layout

TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"
LIGHTON_NAMES = (TOWER, "model.vision_encoder"), (PROJECTOR, "model.vision_projection")
_LAYER, _BLOCK = f"{TOWER}.transformer.layers.{{}}", "tower.blocks.{}"
_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu_exact"}
_TENSORS = {
    "tower.stem.conv": TensorMapping(f"{TOWER}.patch_conv", "v.patch_embd"),
    "tower.stem.norm": TensorMapping(f"{TOWER}.ln_pre", "v.pre_ln"),
    f"{_BLOCK}.norm1": TensorMapping(f"{_LAYER}.attention_norm", "v.blk.{}.ln1"),
    f"{_BLOCK}.attn.proj": TensorMapping(f"{_LAYER}.attention.o_proj", "v.blk.{}.attn_out"),
    f"{_BLOCK}.norm2": TensorMapping(f"{_LAYER}.ffn_norm", "v.blk.{}.ln2"),
    f"{_BLOCK}.mlp.gate": TensorMapping(f"{_LAYER}.feed_forward.gate_proj", "v.blk.{}.ffn_gate"),
    f"{_BLOCK}.mlp.up": TensorMapping(f"{_LAYER}.feed_forward.up_proj", "v.blk.{}.ffn_up"),
    f"{_BLOCK}.mlp.down": TensorMapping(f"{_LAYER}.feed_forward.down_proj", "v.blk.{}.ffn_down"),
    "projector.merger.norm": TensorMapping(f"{PROJECTOR}.norm", "mm.input_norm"),
    "projector.merger.down": TensorMapping(f"{PROJECTOR}.patch_merger.merging_layer", "mm.patch_merger"),
    "projector.mlp.up": TensorMapping(f"{PROJECTOR}.linear_1", "mm.1"),
    "projector.mlp.down": TensorMapping(f"{PROJECTOR}.linear_2", "mm.2"),
}


def build_weight_map(config: Config) -> WeightMap:
    """GGUF interleaves the two halves of each RoPE pair."""
    tower = config.tower
    rotated, values = torch.arange(tower.qkv_width).tensor_split([-tower.width])
    order = rearrange(rotated, "(head pair half) -> (head half pair)", half=2, pair=tower.head_size // 2)
    names = tuple(f"{_LAYER}.attention.{part}_proj" for part in "qkv")
    qkv = TensorMapping(names, SPLIT_QKV, row_order={"gguf": torch.cat([order, values])})
    return WeightMap(
        _TENSORS | {f"{_BLOCK}.attn.qkv": qkv}, ignored=tuple(FAMILY.text_embeddings), aliases=LIGHTON_NAMES
    )


def build_prompt(layout: Layout) -> list[str | int]:
    rows, cols = layout.main.frame_shape
    return [*(cols, "[IMG_BREAK]") * (rows - 1), cols, "[IMG_END]"]


def _read_activation(s: SettingsReader) -> str:
    if (activation := str(s["hidden_act"])) not in _ACTIVATIONS:
        raise CheckpointError(f"vision_config.hidden_act is {activation!r:.40}; expected silu or gelu")
    return _ACTIVATIONS[activation]


SETTINGS = SettingsTable(
    COMMON,
    defaults={"depth": 24, "width": 1024, "heads": 16, "patch_size": 16, "eps": 1e-5},
    supported={
        "vision_feature_layer": -1,
        "projector_hidden_act": "gelu",
        "vision_config.rope_theta": 1e4,
        "preprocessor.do_center_crop": False,
    },
    tensors=WeightMap(_TENSORS, aliases=LIGHTON_NAMES),
    # The first Pixtral has no merger, and transformers loads it as a LLaVA.
    has_merger=lambda s: s.has_tensor("projector.merger.down.weight"),
    model_type=Setting("model_type", write=lambda s: None if "merger_eps" in s else "llava"),
    strategy=Setting("vision_feature_select_strategy", write=lambda s: None if "merger_eps" in s else "full"),
    tower_type=Setting("vision_config.model_type", write="pixtral"),
    feature_layer=Setting("vision_feature_layer", write=-1),
    merge_size=Setting(
        "spatial_merge_size", MERGE_SIZE, 2, gguf_default=1, only_if="has_merger", otherwise=1
    ),
    sizing=WithinEdge,
    longest_edge=Setting(
        "preprocessor.size.longest_edge", (LONGEST_EDGE, IMAGE_SIZE), 1024, gguf_default=REQUIRED
    ),
    image_size=Setting(write=lambda s: s["longest_edge"]),
    kv_heads=lambda s: s["heads"],
    norm="rms",
    hidden_act=Setting(
        "vision_config.hidden_act",
        default=lambda s: "silu" if s["uses_silu"] else "gelu",
        write=lambda s: "silu" if s["activation"] == "swiglu" else "gelu",
    ),
    activation=_read_activation,
    rope=AlternatingRope,
    pre_norm=True,
    **dict.fromkeys(("qkv_bias", "proj_bias", "mlp_bias"), False),
    head=MlpHead,
    out_width=lambda s: s.count_rows("projector.mlp.down.weight"),
    projector_bias=Setting(
        "multimodal_projector_bias", read=lambda s: s.has_tensor("projector.mlp.down.bias")
    ),
    merger_eps=Setting(
        "text_config.rms_norm_eps",
        "mtmd.merger_eps",  # llama.cpp uses the tower's epsilon
        default=1e-6,
        gguf_default=1e-5,
        only_if="has_merger",
        write=lambda s: float(s["merger_eps"]) if "merger_eps" in s else None,
    ),
)

FAMILY: VlmFamily = VlmFamily(
    name="pixtral",
    model_types=("mistral3",),
    detectors={"llava": lambda ckpt: ckpt.settings.get("vision_config.model_type", default="") == "pixtral"},
    projector_type="pixtral",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=(f"{TOWER}.", f"{PROJECTOR}."),
    text_embeddings={"v.token_embd.img_break": "[IMG_BREAK]"},
    placeholder="[IMG]",
    pad="[IMG]",
    prompt=build_prompt,
)

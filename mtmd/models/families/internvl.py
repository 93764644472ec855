"""InternVL 2 to 3.5 with InternViT-300M: a class token and layer scale, over tiles."""

from typing import Any

from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import TowerConfig
from mtmd.errors import CheckpointError
from mtmd.media.timeline import Timeline
from mtmd.models.families import clip, smolvlm
from mtmd.models.families.common import MAX_TILES, MIN_TILES, SCALE_FACTOR, has_qkv_bias
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.tiles import NearestTiles
from mtmd.projectors.mlp import MlpHead
from mtmd.types import Layout, VideoFrames

_SUPPORTED = {
    "vision_config.hidden_act": "gelu",
    "vision_config.norm_type": "layer_norm",  # InternViT-6B's norms on queries and keys span all heads
    "vision_config.use_qk_norm": False,
    "vision_config.qk_normalization": False,
    "vision_config.use_mean_pooling": True,
    "projector_hidden_act": "gelu",
    "vision_feature_layer": -1,
    "select_layer": -1,
    "vision_feature_select_strategy": "default",
    "ps_version": "v2",
    "use_thumbnail": True,
    "downsample_ratio": 0.5,
}
_STEM, _LAYER, _HEAD = "vision_tower.embeddings", "vision_tower.encoder.layer.{}", "multi_modal_projector"


def _map_stem(name: str, gguf: str, original: str, **options: Any) -> TensorMapping:
    return TensorMapping(f"{_STEM}.{name}", gguf, alias=f"vision_model.embeddings.{original}", **options)


def _map_block(name: str, gguf: str, original: str) -> TensorMapping:
    return TensorMapping(
        f"{_LAYER}.{name}", f"v.blk.{{}}.{gguf}", alias=f"vision_model.encoder.layers.{{}}.{original}"
    )


# Each entry has the name in the `-hf` repositories, in GGUF, and in the original repositories.
_WEIGHTS = WeightMap(
    {
        "tower.stem.conv": _map_stem("patch_embeddings.projection", "v.patch_embd", "patch_embedding"),
        "tower.stem.class_token": _map_stem("cls_token", "v.class_embd", "class_embedding", batched=True),
        "tower.stem.positions": _map_stem(
            "position_embeddings", "v.position_embd.weight", "position_embedding", batched=True
        ),
        "tower.blocks.{}.norm1": _map_block("layernorm_before", "ln1", "norm1"),
        "tower.blocks.{}.attn.qkv": TensorMapping(
            tuple(f"{_LAYER}.attention.{part}_proj" for part in "qkv"),
            SPLIT_QKV,
            alias="vision_model.encoder.layers.{}.attn.qkv",
        ),
        "tower.blocks.{}.attn.proj": _map_block("attention.projection_layer", "attn_out", "attn.proj"),
        "tower.blocks.{}.scale1.weight": _map_block("lambda_1", "ls1.weight", "ls1"),
        "tower.blocks.{}.norm2": _map_block("layernorm_after", "ln2", "norm2"),
        "tower.blocks.{}.mlp.up": _map_block("mlp.fc1", "ffn_up", "mlp.fc1"),
        "tower.blocks.{}.mlp.down": _map_block("mlp.fc2", "ffn_down", "mlp.fc2"),
        "tower.blocks.{}.scale2.weight": _map_block("lambda_2", "ls2.weight", "ls2"),
        "projector.norm": TensorMapping(f"{_HEAD}.layer_norm", "mm.model.mlp.0", alias="mlp1.0"),
        "projector.mlp.up": TensorMapping(f"{_HEAD}.linear_1", "mm.model.mlp.1", alias="mlp1.1"),
        "projector.mlp.down": TensorMapping(f"{_HEAD}.linear_2", "mm.model.mlp.3", alias="mlp1.3"),
    },
    ignored=("mask_token",),
    aliases=(("", "model."),),
)


class VideoSampler(smolvlm.SingleTileSampler):
    """One tile per frame. The model defines no frame rate, and was trained on up to 32 frames."""

    fps = 2.0
    most_frames = 32

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        return timeline.starts(timeline.count_at(fps, 1, max_frames), offset=0.5)


def build_prompt(layout: Layout) -> list[str | int]:
    if not isinstance(video := layout.main, VideoFrames):
        return ["<img>", layout.tokens, "</img>"]
    labels = ("\n" * bool(index) + f"Frame{index + 1}: <img>" for index in range(video.grid.frames))
    return [part for label in labels for part in (label, video.frame_tokens, "</img>")]


def _to_side(value: object) -> object:
    """Reduce transformers' (height, width) pair to one number if both are equal."""
    return value[0] if isinstance(value, tuple) and len(value) == 2 and value[0] == value[1] else value


def _read_tower(s: SettingsReader) -> TowerConfig:
    if "v.blk.0.attn_q_norm.weight" in s.checkpoint.names:
        raise CheckpointError("this is InternViT-6B, and only InternViT-300M is supported")
    return s.build_part(TowerConfig)


SETTINGS = SettingsTable(
    clip.VIT,
    defaults={"depth": 24, "width": 1024, "heads": 16},
    supported=_SUPPORTED | {"force_image_size": lambda s: s["image_size"]},
    tensors=_WEIGHTS,
    patch_size=Setting(default=14, read=lambda s: _to_side(s.get_stored("patch_size"))),
    image_size=Setting(default=448, read=lambda s: _to_side(s.get_stored("image_size"))),
    merge_size=Setting(gguf=SCALE_FACTOR, default=2),
    do_resize=True,  # its processor always resizes while tiling, regardless of the stored value
    sizing=NearestTiles,
    tile_size=Setting(
        saved_as=("preprocessor.size.height", "preprocessor.size.width"), read=lambda s: s["image_size"]
    ),
    min_tiles=Setting(("preprocessor.min_patches", "min_dynamic_patch"), MIN_TILES, 1),
    do_split=Setting("dynamic_image_size", default=True),
    max_tiles=Setting(
        ("preprocessor.max_patches", "max_dynamic_patch"),
        MAX_TILES,
        default=12,
        only_if="do_split",
        otherwise=1,
    ),
    video=VideoSampler,
    tower=_read_tower,
    kv_heads=lambda s: s["heads"],
    activation="gelu",
    class_token=True,
    layer_scale=True,
    patch_bias=True,
    qkv_bias=Setting("vision_config.attention_bias", read=has_qkv_bias),
    head=MlpHead,
    out_width=lambda s: s.count_rows("projector.mlp.down.weight"),
    projector_bias=True,
    norms_units=True,
)

FAMILY = VlmFamily(
    name="internvl",
    model_types=("internvl", "internvl_chat"),
    projector_type="internvl",
    settings=SETTINGS,
    prefixes=("vision_tower.", "multi_modal_projector.", "vision_model.", "mlp1."),
    placeholder="<IMG_CONTEXT>",
    pad="<IMG_CONTEXT>",
    prompt=build_prompt,
    video_as_images=True,
)

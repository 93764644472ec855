"""The tensors and settings shared by Qwen's towers and by MiMoVL, which derives from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mtmd.checkpoint.formats.weight_map import TensorMapping
from mtmd.config import FrameSampler
from mtmd.layers.vision_rope import Rope2d
from mtmd.models.families.common import COMMON, MAX_PIXELS, MERGE_SIZE, MIN_PIXELS
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.stretch import SmartResize

PLACEHOLDER, PAD = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
MIN_FRAMES = 4

TENSORS = {
    "tower.stem.conv.weight": TensorMapping(
        "visual.patch_embed.proj.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1"), axis=2
    ),
    "tower.blocks.{}.norm1": TensorMapping("visual.blocks.{}.norm1", "v.blk.{}.ln1"),
    "tower.blocks.{}.attn.qkv": TensorMapping("visual.blocks.{}.attn.qkv", "v.blk.{}.attn_qkv"),
    "tower.blocks.{}.attn.proj": TensorMapping("visual.blocks.{}.attn.proj", "v.blk.{}.attn_out"),
    "tower.blocks.{}.norm2": TensorMapping("visual.blocks.{}.norm2", "v.blk.{}.ln2"),
    "tower.blocks.{}.mlp.gate": TensorMapping("visual.blocks.{}.mlp.gate_proj", "v.blk.{}.ffn_gate"),
    "tower.blocks.{}.mlp.up": TensorMapping("visual.blocks.{}.mlp.up_proj", "v.blk.{}.ffn_up"),
    "tower.blocks.{}.mlp.down": TensorMapping("visual.blocks.{}.mlp.down_proj", "v.blk.{}.ffn_down"),
    "projector.norm": TensorMapping("visual.merger.ln_q", "v.post_ln"),
    "projector.up": TensorMapping("visual.merger.mlp.0", "mm.0"),
    "projector.down": TensorMapping("visual.merger.mlp.2", "mm.2"),
}


@dataclass(frozen=True, kw_only=True)
class VideoSampler(FrameSampler):
    fps = 2.0
    most_frames = 768
    video_min_pixels: int
    video_max_pixels: int


def build_image_prompt(tokens: int) -> list[str | int]:
    return ["<|vision_start|>", tokens, "<|vision_end|>"]


def make_video_default(class_default: int, without_file: object) -> Callable[[SettingsReader], object]:
    """Return a default that is `class_default` if the video processor has a file, or else `without_file`."""

    def get_default(s: SettingsReader) -> object:
        has_file = (s.settings.tree or {}).get("video_preprocessor") is not None
        return class_default if has_file else s.evaluate(without_file)

    return get_default


PIXEL_LIMITS = SettingsTable(
    min_pixels=Setting(("preprocessor.min_pixels", "preprocessor.size.shortest_edge"), MIN_PIXELS),
    max_pixels=Setting(("preprocessor.max_pixels", "preprocessor.size.longest_edge"), MAX_PIXELS),
)
SETTINGS = SettingsTable(
    COMMON,
    PIXEL_LIMITS,
    defaults={"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280},
    patch_size=Setting(
        ("vision_config.patch_size", "vision_config.spatial_patch_size"),
        saved_as=("vision_config.patch_size", "preprocessor.patch_size"),
    ),
    merge_size=Setting("vision_config.spatial_merge_size", MERGE_SIZE, 2),
    frames_per_patch=Setting("vision_config.temporal_patch_size", default=2),
    sizing=SmartResize,
    video_min_pixels=Setting(
        ("video_preprocessor.min_pixels", "video_preprocessor.size.shortest_edge"),
        "mtmd.video_min_pixels",
        saved_as="video_preprocessor.size.shortest_edge",
    ),
    video_max_pixels=Setting(
        ("video_preprocessor.max_pixels", "video_preprocessor.size.longest_edge"),
        "mtmd.video_max_pixels",
        saved_as="video_preprocessor.size.longest_edge",
    ),
    depth=Setting("vision_config.depth"),
    heads=Setting("vision_config.num_heads"),
    kv_heads=Setting("vision_config.num_key_value_heads", saved_as=()),
    eps=Setting(default=1e-6),
    rope=Rope2d,
    out_width=Setting("vision_config.out_hidden_size"),
)
build_family = partial(VlmFamily, prefixes=("visual.",), placeholder=PLACEHOLDER, pad=PAD, has_grid=True)

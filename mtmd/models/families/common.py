"""The settings common to all families, and the GGUF keys that several share."""

import math
from typing import Any

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.safetensors_reader import PROCESSORS
from mtmd.config import MOST_BLOCKS, Mode, Preprocessing, TowerConfig
from mtmd.models.families.settings_table import Count, Setting, SettingsReader, SettingsTable
from mtmd.models.vision.stems import PatchStem

MIN_PIXELS, MAX_PIXELS = "clip.vision.image_min_pixels", "clip.vision.image_max_pixels"
MERGE_SIZE, SCALE_FACTOR = "clip.vision.spatial_merge_size", "clip.vision.projector.scale_factor"
IMAGE_SIZE, LONGEST_EDGE = "clip.vision.image_size", "clip.vision.preproc_image_size"
MIN_TILES, MAX_TILES = "clip.vision.preproc_min_tiles", "clip.vision.preproc_max_tiles"
RESAMPLE = "mtmd.resample"  # keys under `mtmd.` hold settings for which llama.cpp has no key

CLIP_STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
HALF_STATISTICS = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
# Indexed by Pillow's resampling filter IDs.
_FILTERS = "nearest", "lanczos", "bilinear_antialiased", "bicubic", "box", "hamming"
_DUMMY_SIDE = 40  # in patches; llama.cpp requires image_size even for variable-size towers


def _read_resample(s: SettingsReader) -> object:
    declared = s.get_stored("resample")
    return _FILTERS[declared] if type(declared) is int and 0 <= declared < len(_FILTERS) else declared


def read_position_table_side(s: SettingsReader) -> int:
    return math.isqrt(s.count_rows("tower.stem.positions"))


def has_qkv_bias(s: SettingsReader) -> bool:
    return s.has_tensor("tower.blocks.0.attn.qkv.bias")


# Every mmproj file has these, so a family's defaults for them apply only to JSON.
_GGUF_REQUIRED = "depth", "patch_size", "image_size", "width", "heads", "out_width", "eps", *CLIP_STATISTICS
_NO_DEFAULT: Any = Setting(gguf_default=REQUIRED)

COMMON = SettingsTable(
    SettingsTable(**dict.fromkeys(_GGUF_REQUIRED, _NO_DEFAULT)),
    defaults=CLIP_STATISTICS,
    supported={
        **{f"{processor}.do_normalize": True for processor in PROCESSORS},
        **{f"{processor}.do_rescale": True for processor in PROCESSORS},
        **{f"{processor}.rescale_factor": 1 / 255 for processor in PROCESSORS},
        "vision_config.rope_parameters.rope_theta": 10000.0,
    },
    preprocessing=Preprocessing,
    patch_size=Count("vision_config.patch_size", "clip.vision.patch_size"),
    image_size=Count(gguf=IMAGE_SIZE, write=lambda s: (s["position_table"] or _DUMMY_SIDE) * s["patch_size"]),
    # JSON may store a float as an integer, but GGUF must not.
    image_mean=Setting(
        "preprocessor.image_mean", "clip.vision.image_mean", write=lambda s: (*map(float, s["image_mean"]),)
    ),
    image_std=Setting(
        "preprocessor.image_std", "clip.vision.image_std", write=lambda s: (*map(float, s["image_std"]),)
    ),
    resample=Setting("preprocessor.resample", RESAMPLE, "bicubic", saved_as=(), read=_read_resample),
    do_resize=Setting("preprocessor.do_resize", "mtmd.do_resize", True, saved_as=()),
    video_do_resize=Setting(
        ("video_preprocessor.do_resize", "preprocessor.do_resize"), "mtmd.video_do_resize", True, saved_as=()
    ),
    tower=TowerConfig,
    stem=PatchStem,
    has_tower=Setting(gguf="clip.has_vision_encoder", write=True),
    depth=Setting(
        "vision_config.num_hidden_layers",
        "clip.vision.block_count",
        max_value=MOST_BLOCKS,
        write=lambda s: len(s["modes"]),
    ),
    modes=lambda s: (Mode.FULL.value,) * s["depth"],
    width=Count("vision_config.hidden_size", "clip.vision.embedding_length"),
    ffn_width=Setting(
        "vision_config.intermediate_size",
        "clip.vision.feed_forward_length",
        read=lambda s: s.count_rows("tower.blocks.0.mlp.up.weight"),
    ),
    heads=Count("vision_config.num_attention_heads", "clip.vision.attention.head_count"),
    kv_heads=Count(gguf="clip.vision.attention.head_count_kv", default=lambda s: s["heads"]),
    head_size=lambda s: s["width"] // s["heads"],
    eps=Setting(gguf="clip.vision.attention.layer_norm_epsilon", write=lambda s: float(s["eps"])),
    uses_silu=Setting(
        gguf="clip.use_silu", default=False, write=lambda s: s["activation"] == "swiglu" or None
    ),
    uses_gelu=Setting(
        gguf="clip.use_gelu",
        default=False,
        write=lambda s: s["activation"] not in ("swiglu", "quick_gelu") or None,
    ),
    out_width=Setting("text_config.hidden_size", "clip.vision.projection_dim"),
)
LAYER_NORM_MERGER = SettingsTable(merger_norm="layer", merger_norm_bias=True, merger_bias=True)

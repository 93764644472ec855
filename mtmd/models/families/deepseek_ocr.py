"""DeepSeek-OCR: SAM over tiles and a padded overview, and CLIP's blocks in the projector."""

import math

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import MOST_BLOCKS
from mtmd.models.families.common import COMMON, HALF_STATISTICS, MAX_TILES, MIN_TILES
from mtmd.models.families.family import OcrConfig, VlmFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsReader, SettingsTable
from mtmd.models.vision.sam import SamStem
from mtmd.preprocess.overviews import RowsAndSquare
from mtmd.projectors.deep_encoder import ClipReaderHead
from mtmd.tasks.markdown.sanitizer import sanitize_markdown

_SAM, _CLIP = "model.sam_model", "model.vision_model"
_BLOCK, _LAYER = "tower.blocks.{}", f"{_SAM}.blocks.{{}}"
_CLIP_BLOCK, _CLIP_LAYER = "projector.blocks.{}", f"{_CLIP}.transformer.layers.{{}}"
SAM_TENSORS = {
    "tower.stem.conv": TensorMapping(f"{_SAM}.patch_embed.proj", "v.sam.patch_embd"),
    "tower.stem.positions": TensorMapping(f"{_SAM}.pos_embed", "v.sam.pos_embd.weight", batched=True),
    f"{_BLOCK}.norm1": TensorMapping(f"{_LAYER}.norm1", "v.sam.blk.{}.pre_ln"),
    f"{_BLOCK}.attn.qkv": TensorMapping(f"{_LAYER}.attn.qkv", "v.sam.blk.{}.attn.qkv"),
    f"{_BLOCK}.attn.offsets.rows": TensorMapping(
        f"{_LAYER}.attn.rel_pos_h", "v.sam.blk.{}.attn.pos_h.weight"
    ),
    f"{_BLOCK}.attn.offsets.cols": TensorMapping(
        f"{_LAYER}.attn.rel_pos_w", "v.sam.blk.{}.attn.pos_w.weight"
    ),
    f"{_BLOCK}.attn.proj": TensorMapping(f"{_LAYER}.attn.proj", "v.sam.blk.{}.attn.out"),
    f"{_BLOCK}.norm2": TensorMapping(f"{_LAYER}.norm2", "v.sam.blk.{}.post_ln"),
    f"{_BLOCK}.mlp.up": TensorMapping(f"{_LAYER}.mlp.lin1", "v.sam.blk.{}.mlp.lin1"),
    f"{_BLOCK}.mlp.down": TensorMapping(f"{_LAYER}.mlp.lin2", "v.sam.blk.{}.mlp.lin2"),
    "projector.narrow": TensorMapping(f"{_SAM}.neck.0", "v.sam.neck.0"),
    "projector.norm1": TensorMapping(f"{_SAM}.neck.1", "v.sam.neck.1"),
    "projector.smooth": TensorMapping(f"{_SAM}.neck.2", "v.sam.neck.2"),
    "projector.norm2": TensorMapping(f"{_SAM}.neck.3", "v.sam.neck.3"),
    "projector.halve1": TensorMapping(f"{_SAM}.net_2", "v.sam.net_2"),
    "projector.halve2": TensorMapping(f"{_SAM}.net_3", "v.sam.net_3"),
    "projector.separator": TensorMapping("model.view_seperator", "v.view_seperator"),
    "projector.down": TensorMapping("model.projector.layers", "mm.model.fc"),
}
_WEIGHTS = WeightMap(
    SAM_TENSORS
    | {
        f"{_CLIP_BLOCK}.norm1": TensorMapping(f"{_CLIP_LAYER}.layer_norm1", "v.blk.{}.ln1"),
        f"{_CLIP_BLOCK}.attn.qkv": TensorMapping(f"{_CLIP_LAYER}.self_attn.qkv_proj", "v.blk.{}.attn_qkv"),
        f"{_CLIP_BLOCK}.attn.proj": TensorMapping(f"{_CLIP_LAYER}.self_attn.out_proj", "v.blk.{}.attn_out"),
        f"{_CLIP_BLOCK}.norm2": TensorMapping(f"{_CLIP_LAYER}.layer_norm2", "v.blk.{}.ln2"),
        f"{_CLIP_BLOCK}.mlp.up": TensorMapping(f"{_CLIP_LAYER}.mlp.fc1", "v.blk.{}.ffn_up"),
        f"{_CLIP_BLOCK}.mlp.down": TensorMapping(f"{_CLIP_LAYER}.mlp.fc2", "v.blk.{}.ffn_down"),
        "projector.class_token": TensorMapping(f"{_CLIP}.embeddings.class_embedding", "v.class_embd"),
        "projector.positions": TensorMapping(
            f"{_CLIP}.embeddings.position_embedding.weight", "v.position_embd.weight"
        ),
        "projector.norm": TensorMapping(f"{_CLIP}.pre_layrnorm", "v.pre_ln"),
        "projector.row_end": TensorMapping("model.image_newline", "v.image_newline"),
    },
    ignored=("embeddings.patch_embedding", "v.patch_embd", "position_ids"),  # SAM replaces this stem
)
SAM_KEYS, _CLIP_KEYS = "vision_config.width.sam_vit_b", "vision_config.width.clip-l-14-224"


def _read_position_table_side(s: SettingsReader) -> int:
    return math.isqrt(math.prod(s.get_shape("tower.stem.positions")) // s["width"])


# The standard GGUF keys describe the second transformer, not SAM.
SAM = SettingsTable(
    COMMON,
    defaults={"patch_size": 16, "eps": 1e-6, **HALF_STATISTICS},
    patch_size=16,
    merge_size=4,
    image_size=Setting("vision_config.image_size", write=lambda s: s["overview_size"]),
    overview_size=Setting("preprocessor.size.height", "mtmd.overview_size", 1024),
    min_tiles=Setting("preprocessor.min_patches", MIN_TILES, 2),
    stem=SamStem,
    position_table=_read_position_table_side,
    table_resize="bicubic_antialiased",
    patch_bias=True,
    sam_window=Setting("vision_config.window_size", "clip.vision.window_size", 14),
    global_blocks=Setting(f"{SAM_KEYS}.global_attn_indexes", "mtmd.global_blocks", (2, 5, 8, 11)),
    depth=Setting(f"{SAM_KEYS}.layers", "clip.vision.sam.block_count", 12),
    width=Setting(f"{SAM_KEYS}.width", "clip.vision.sam.embedding_length", 768),
    ffn_width=Setting((), ()),
    heads=Setting(f"{SAM_KEYS}.heads", "clip.vision.sam.head_count", 12),
    kv_heads=Setting(gguf=()),
    norm="layer",
    eps=1e-6,
    activation="gelu",
    out_width=Setting("projector_config.n_embed", read=lambda s: s.count_rows("projector.down.weight")),
    neck_width=lambda s: s.count_rows("projector.narrow.weight"),
    halved_width=lambda s: s.count_rows("projector.halve1.weight"),
    reader_width=Setting(
        gguf="clip.vision.embedding_length", read=lambda s: s.count_rows("projector.halve2.weight")
    ),
    reader_ffn_width=Setting(
        gguf="clip.vision.feed_forward_length",
        read=lambda s: s.count_rows("projector.blocks.0.mlp.up.weight"),
    ),
    reader_depth=Setting(gguf="clip.vision.block_count", default=24, max_value=MOST_BLOCKS),
    reader_heads=Count(gguf="clip.vision.attention.head_count"),
)
SETTINGS = SettingsTable(
    SAM,
    tensors=_WEIGHTS,
    sizing=RowsAndSquare,
    tile_size=Setting(gguf="mtmd.tile_size", default=640),
    max_tiles=Setting(gguf=MAX_TILES, default=9),
    head=ClipReaderHead,
    reader_depth=Setting(f"{_CLIP_KEYS}.layers"),
    reader_heads=Setting(f"{_CLIP_KEYS}.heads"),
    reader_table=lambda s: math.isqrt(s.count_rows("projector.positions")),
)

FAMILY = VlmFamily(
    name="deepseek_ocr",
    model_types=("deepseek_vl_v2",),
    projector_type="deepseekocr",
    settings=SETTINGS,
    prefixes=("sam_model.", "vision_model.", "qwen2_model.", "projector.", "view_seperator", "image_newline"),
    placeholder="<image>",
    pad="<image>",
    prompt=lambda layout: [layout.tokens],
    ocr=lambda *_: OcrConfig("\nFree OCR.", 1684, sanitize_markdown),
)

"""PaddleOCR-VL: a variable-size SigLIP tower, with interpolated position embeddings and 2-D RoPE."""

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.layers.vision_rope import Rope2d
from mtmd.models.families import qwen, siglip
from mtmd.models.families.common import CLIP_STATISTICS, LAYER_NORM_MERGER, read_position_table_side
from mtmd.models.families.family import OcrConfig, VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.preprocess.stretch import StretchText
from mtmd.projectors.merger import MergerHead
from mtmd.tasks.markdown.sanitizer import convert_plain_text

_START, _PAD, _END = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
_WEIGHTS = WeightMap(
    siglip.map_tower_tensors("visual.vision_model")
    | {
        "projector.norm": TensorMapping("mlp_AR.pre_norm", "mm.input_norm"),
        "projector.up": TensorMapping("mlp_AR.linear_1", "mm.1"),
        "projector.down": TensorMapping("mlp_AR.linear_2", "mm.2"),
    },
    ignored=("packing_position_embedding", "vision_model.head."),  # in the checkpoint, but unused
    aliases=(("mlp_AR", "model.projector"),),
)


SETTINGS = SettingsTable(
    siglip.TOWER,
    qwen.PIXEL_LIMITS,
    LAYER_NORM_MERGER,
    defaults={"depth": 27, "width": 1152, "heads": 16, "patch_size": 14, **CLIP_STATISTICS},
    supported={"vision_config.spatial_merge_size": 2},
    tensors=_WEIGHTS,
    merge_size=2,
    sizing=StretchText,
    min_pixels=Setting(default=384**2, gguf_default=REQUIRED),
    max_pixels=Setting(default=1536**2, gguf_default=REQUIRED),
    rope=Rope2d,
    position_table=read_position_table_side,
    table_resize="bilinear",
    head=MergerHead,
    out_width=lambda s: s.count_rows("projector.down.weight"),
    merger_eps=1e-5,
)

FAMILY = VlmFamily(
    name="paddleocr",
    model_types=("paddleocr_vl",),
    projector_type="paddleocr",
    settings=SETTINGS,
    prefixes=("visual.", "mlp_AR.", "projector."),
    placeholder=_START + _PAD + _END,
    pad=_PAD,
    has_grid=True,
    prompt=lambda layout: [_START, layout.tokens, _END],
    mrope=3,
    ocr=lambda *_: OcrConfig("OCR:", 1584, convert_plain_text),
)

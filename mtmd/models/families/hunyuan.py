"""HunyuanOCR: a variable-size SigLIP-sized tower, with marker tokens around an image and after each row."""

from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.models.families import clip, qwen
from mtmd.models.families.common import MERGE_SIZE, RESAMPLE, read_position_table_side
from mtmd.models.families.family import OcrConfig, VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.preprocess.stretch import StretchWithMarks
from mtmd.projectors.perceive import PerceiveHead
from mtmd.tasks.markdown.sanitizer import sanitize_markdown

_START, _END, _PAD = (f"<\uff5chy_place\u2581holder\u2581no\u2581{n}\uff5c>" for n in (100, 101, 102))
# The training prompt: Markdown in reading order, without headers and footers.
_OCR_PROMPT = (
    "提取文档图片中正文的所有信息用markdown格式表示，其中页眉、页脚部分忽略，"  # noqa: RUF001
    "表格用html格式表达，文档中公式用latex格式表示，按照阅读顺序组织进行解析。"  # noqa: RUF001
)
_LAYER, _HEAD = "vit.layers.{}", "vit.perceive"
_WEIGHTS = WeightMap(
    {
        "tower.stem.conv": TensorMapping("vit.embeddings.patch_embedding", "v.patch_embd"),
        "tower.stem.positions": TensorMapping(
            "vit.embeddings.position_embedding.weight",
            "v.position_embd.weight",
            flat=("safetensors", "gguf"),
            skipped_rows=1,
        ),
        "tower.blocks.{}.norm1": TensorMapping(f"{_LAYER}.input_layernorm", "v.blk.{}.ln1"),
        "tower.blocks.{}.attn.qkv": TensorMapping(
            tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"), SPLIT_QKV
        ),
        "tower.blocks.{}.attn.proj": TensorMapping(f"{_LAYER}.self_attn.o_proj", "v.blk.{}.attn_out"),
        "tower.blocks.{}.norm2": TensorMapping(f"{_LAYER}.post_attention_layernorm", "v.blk.{}.ln2"),
        "tower.blocks.{}.mlp.up": TensorMapping(f"{_LAYER}.mlp.dense_h_to_4h", "v.blk.{}.ffn_up"),
        "tower.blocks.{}.mlp.down": TensorMapping(f"{_LAYER}.mlp.dense_4h_to_h", "v.blk.{}.ffn_down"),
        "projector.norm1": TensorMapping(f"{_HEAD}.before_rms", "mm.pre_norm"),
        "projector.merge": TensorMapping(f"{_HEAD}.proj.0", "mm.0"),
        "projector.up": TensorMapping(f"{_HEAD}.proj.2", "mm.2"),
        "projector.down": TensorMapping(f"{_HEAD}.mlp", "mm.model.fc"),
        "projector.norm2": TensorMapping(f"{_HEAD}.after_rms", "mm.post_norm"),
        "projector.start": TensorMapping(f"{_HEAD}.image_begin", "mm.image_begin"),
        "projector.row_end": TensorMapping(f"{_HEAD}.image_newline", "v.image_newline"),
        "projector.end": TensorMapping(f"{_HEAD}.image_end", "mm.image_end"),
    },
    ignored=("image_sep", "view_seperator"),
)

SETTINGS = SettingsTable(
    clip.VIT,
    qwen.PIXEL_LIMITS,
    defaults={
        "depth": 27,
        "width": 1152,
        "heads": 16,
        "patch_size": 16,
        "eps": 1e-5,
        "min_pixels": 512**2,
        "max_pixels": 2048**2,
    },
    supported={
        "vision_config.hidden_act": "gelu",
        "vision_config.interpolate_mode": "bilinear",
        "vision_config.cat_extra_token": 1,
    },
    tensors=_WEIGHTS,
    resample=Setting((), RESAMPLE),
    merge_size=Setting("vision_config.spatial_merge_size", MERGE_SIZE, 2),
    sizing=StretchWithMarks,
    image_size=Setting("vision_config.max_image_size"),
    position_table=read_position_table_side,
    table_resize=Setting(gguf="mtmd.table_resize", default="bilinear"),
    eps=Setting("vision_config.rms_norm_eps"),
    activation="gelu",
    patch_bias=True,
    head=PerceiveHead,
    out_width=lambda s: s.count_rows("projector.down.weight"),
)

FAMILY = VlmFamily(
    name="hunyuan",
    model_types=("hunyuan_vl",),
    projector_type="hunyuanvl",
    settings=SETTINGS,
    prefixes=("vit.",),
    placeholder=_START + _PAD + _END,
    pad=_PAD,
    prompt=lambda layout: [_START, layout.tokens, _END],
    mrope=4,
    ocr=lambda *_: OcrConfig(_OCR_PROMPT, 2048, sanitize_markdown),
)

"""dots.ocr: Qwen2-VL's architecture with RMSNorm, SwiGLU, no biases, and norms around the blocks."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import qwen
from mtmd.models.families.common import LAYER_NORM_MERGER, SCALE_FACTOR, has_qkv_bias
from mtmd.models.families.family import OcrConfig, VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.projectors.merger import MergerHead
from mtmd.tasks.markdown.sanitizer import sanitize_markdown

_START, _PAD, _END = "<|img|>", "<|imgpad|>", "<|endofimg|>"
_STEM, _LAYER = "vision_tower.patch_embed.patchifier", "vision_tower.blocks.{}"
_WEIGHTS = WeightMap(
    {
        "tower.stem.conv": TensorMapping(f"{_STEM}.proj", "v.patch_embd"),
        "tower.stem.norm": TensorMapping(f"{_STEM}.norm", "v.pre_ln"),
        "tower.blocks.{}.norm1": TensorMapping(f"{_LAYER}.norm1", "v.blk.{}.ln1"),
        "tower.blocks.{}.attn.qkv": TensorMapping(f"{_LAYER}.attn.qkv", "v.blk.{}.attn_qkv"),
        "tower.blocks.{}.attn.proj": TensorMapping(f"{_LAYER}.attn.proj", "v.blk.{}.attn_out"),
        "tower.blocks.{}.norm2": TensorMapping(f"{_LAYER}.norm2", "v.blk.{}.ln2"),
        "tower.blocks.{}.mlp.gate": TensorMapping(f"{_LAYER}.mlp.fc1", "v.blk.{}.ffn_gate"),
        "tower.blocks.{}.mlp.up": TensorMapping(f"{_LAYER}.mlp.fc3", "v.blk.{}.ffn_up"),
        "tower.blocks.{}.mlp.down": TensorMapping(f"{_LAYER}.mlp.fc2", "v.blk.{}.ffn_down"),
        "tower.norm": TensorMapping("vision_tower.post_trunk_norm", "mm.post_norm"),
        "projector.norm": TensorMapping("vision_tower.merger.ln_q", "mm.input_norm"),
        "projector.up": TensorMapping("vision_tower.merger.mlp.0", "mm.0"),
        "projector.down": TensorMapping("vision_tower.merger.mlp.2", "mm.2"),
    }
)

SETTINGS = SettingsTable(
    qwen.SETTINGS,
    LAYER_NORM_MERGER,
    defaults={"depth": 42, "width": 1536, "heads": 12, "patch_size": 14, "eps": 1e-5, "max_pixels": 3360**2},
    supported={"vision_config.temporal_patch_size": 1, "vision_config.is_causal": False},
    tensors=_WEIGHTS,
    merge_size=Setting(gguf=SCALE_FACTOR),
    frames_per_patch=1,
    depth=Setting("vision_config.num_hidden_layers"),
    width=Setting("vision_config.embed_dim", read=lambda s: s.count_rows("tower.stem.norm.weight")),
    heads=Setting("vision_config.num_attention_heads"),
    norm="rms",
    eps=Setting("vision_config.rms_norm_eps"),
    activation="swiglu",
    patch_bias=True,
    pre_norm=True,
    final_norm=Setting("vision_config.post_norm", default=True),
    qkv_bias=Setting("vision_config.use_bias", read=has_qkv_bias),
    **dict.fromkeys(("proj_bias", "mlp_bias"), lambda s: s["qkv_bias"]),
    head=MergerHead,
    out_width=Setting("vision_config.hidden_size", read=lambda s: s.count_rows("projector.down.weight")),
    merger_eps=1e-6,
)

FAMILY = VlmFamily(
    name="dots",
    model_types=("dots_ocr",),
    projector_type="dots_ocr",
    settings=SETTINGS,
    prefixes=("vision_tower.",),
    placeholder=_START + _PAD + _END,
    pad=_PAD,
    has_grid=True,
    prompt=lambda layout: [_START, layout.tokens, _END],
    ocr=lambda *_: OcrConfig("Extract the text content from this image.", 2324, sanitize_markdown),
)

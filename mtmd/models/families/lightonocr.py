"""LightOnOCR: Mistral 3's tower with different tensor names, feeding a Qwen3, with no row separators."""

from dataclasses import replace

from mtmd.checkpoint.formats.interface import Checkpoint
from mtmd.checkpoint.formats.weight_map import WeightMap
from mtmd.config import Config
from mtmd.models.families import pixtral, qwen
from mtmd.models.families.family import OcrConfig
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.tasks.markdown.sanitizer import sanitize_markdown


def build_weight_map(config: Config) -> WeightMap:
    return pixtral.build_weight_map(config).with_prefixes(pixtral.LIGHTON_NAMES)


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    """LightOnOCR is published under Mistral 3's model type."""
    return "lighton" in str(checkpoint.settings.get("architectures", default="")).lower()


FAMILY = replace(
    pixtral.FAMILY,
    name="lightonocr",
    model_types=("lighton_ocr",),
    detectors={"pixtral": matches_checkpoint},
    projector_type="lightonocr",
    settings=SettingsTable(pixtral.SETTINGS, merger_eps=Setting(gguf_default=1e-6)),
    weights=build_weight_map,
    prefixes=("vision_encoder.", "vision_projection.", *pixtral.FAMILY.prefixes),
    text_embeddings={},
    placeholder=qwen.PAD,
    pad=qwen.PAD,
    prompt=lambda layout: [layout.tokens],
    ocr=lambda *_: OcrConfig("", 1540, sanitize_markdown),  # it was trained with no prompt
)

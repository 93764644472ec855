"""Internal: the model families, one module each, and their registry."""

from dataclasses import replace
from importlib import import_module

from mtmd.checkpoint.formats.interface import REQUIRED, Checkpoint
from mtmd.errors import CheckpointError
from mtmd.models.families.family import AudioFamily, Family, RetrievalFamily, VlmFamily
from mtmd.models.families.settings_table import VISION_ONLY_SUFFIX

_MODULES = (
    *("mimovl", "smolvlm", "smolvlm2", "qwen2vl", "qwen25vl", "qwen3vl", "kimivl", "kimik25"),
    *("glm4v", "glm46v", "lfm2", "gemma3", "gemma4", "gemma4_unified", "pixtral", "internvl"),
    *("llava", "llava_next", "minimax", "minicpm"),
    *("paddleocr", "lightonocr", "hunyuan", "dots", "deepseek_ocr", "deepseek_ocr2"),
    *("siglip", "siglip2", "clip", "dinov2", "dinov3", "vit"),
    *("whisper", "qwen2_audio", "voxtral", "ultravox", "mimo_audio"),
)
FAMILIES: dict[str, Family] = {name: import_module(f"{__name__}.{name}").FAMILY for name in _MODULES}
"""Each family has the name of its module."""
VLM_FAMILIES = {name: family for name, family in FAMILIES.items() if isinstance(family, VlmFamily)}
TOWER_PREFIXES = (
    "v.token_embd.",
    *(prefix for family in FAMILIES.values() for prefix in family.stored_prefixes),
)
"""The prefixes of the tensor names in a saved tower."""


def has_vision_settings(checkpoint: Checkpoint) -> bool:
    if (tree := checkpoint.settings.tree) is not None:
        return isinstance(tree.get("vision_config"), dict)
    return any(key.startswith("clip.vision.") for key in checkpoint.settings.values)


def has_tower(checkpoint: Checkpoint) -> bool:
    by_type = find_family_by_type(checkpoint.settings.get("model_type", default=None))
    return has_vision_settings(checkpoint) or isinstance(by_type, AudioFamily)


def find_family_by_type(model_type: object) -> VlmFamily | None:
    """Return the family for a config's `model_type`, which may be that of its text model."""
    type_name = str(model_type).removesuffix("_text")
    return next((family for family in VLM_FAMILIES.values() if type_name in family.model_types), None)


def detect_family(checkpoint: Checkpoint) -> Family:
    known: dict[str, Family]
    if checkpoint.format == "gguf":
        key_name, keys = "projector type", ("clip.vision.projector_type", "clip.projector_type")
        known = {}
        for vlm_family in VLM_FAMILIES.values():
            known.setdefault(vlm_family.projector_type, vlm_family)
    else:
        key_name, keys = "model type", ("model_type", "vision_model_type")
        known = {type_name: family for family in FAMILIES.values() for type_name in family.model_types}
    has_vision = has_vision_settings(checkpoint)
    if not has_vision and checkpoint.format == "gguf":
        type_name = checkpoint.settings.get("clip.audio.projector_type", "clip.projector_type", default=None)
        if isinstance(family := known.get(str(type_name)), AudioFamily):
            return family
        raise CheckpointError(
            f"this is an audio tower of unknown type {type_name!r:.60}, with no vision tower"
        )
    if not has_vision and has_tower(checkpoint):
        return known[checkpoint.settings.get("model_type")]
    has_vocabulary = any(key.endswith("vocab_size") for key in checkpoint.settings.values)
    if has_vocabulary and not has_vision and "patch_size" not in checkpoint.settings.values:
        raise CheckpointError("this is a text model, with no vision tower")
    is_early_llava = checkpoint.settings.get("clip.has_llava_projector", default=False)  # has no type key
    declared = str(checkpoint.settings.get(*keys, default="mlp" if is_early_llava else REQUIRED))
    if declared not in known:
        if isinstance(family := known.get(declared.removesuffix(VISION_ONLY_SUFFIX)), RetrievalFamily):
            return replace(family, prefixes=("",))
        raise CheckpointError(f"unknown {key_name} {declared!r:.60}; the known ones are {', '.join(known)}")
    if not has_vision and isinstance(known[declared], VlmFamily):
        raise CheckpointError("config.json has no vision_config, so this is a text model")
    return refine_family(checkpoint, known[declared])


def refine_family(checkpoint: Checkpoint, by_type: Family) -> Family:
    """Return the family that is published under `by_type`'s model or projector type, or else `by_type`."""
    candidates = (family for family in FAMILIES.values() if by_type.name in family.detectors)
    return next((family for family in candidates if family.detectors[by_type.name](checkpoint)), by_type)

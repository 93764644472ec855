"""Ultravox 0.5 and later: Whisper's encoder without padding, and a SwiGLU over each 8 encoder frames."""

from dataclasses import replace

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import voxtral
from mtmd.models.families.settings_table import Count, SettingsTable
from mtmd.projectors.stacking import StackedSwigluHead

_WEIGHTS = WeightMap(
    voxtral.TENSORS
    | {
        "projector.norm1": TensorMapping("multi_modal_projector.ln_pre", "mm.a.norm_pre"),
        "projector.norm2": TensorMapping("multi_modal_projector.ln_mid", "mm.a.norm_mid"),
    }
)

FAMILY = replace(
    voxtral.FAMILY,
    name="ultravox",
    model_types=("ultravox",),
    projector_type="ultravox",
    settings=SettingsTable(
        voxtral.SETTINGS,
        supported={"projector_act": "swiglu", "projector_ln_mid": True},
        tensors=_WEIGHTS,
        padding="none",
        stack_factor=Count("stack_factor", "clip.audio.projector.stack_factor", 8),
        rows_a_token=lambda s: s["stack_factor"],
        head=StackedSwigluHead,
    ),
    placeholder="<|audio|>",
    pad="<|audio|>",
    prompt=lambda layout: [layout.tokens],
)

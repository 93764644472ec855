"""Qwen2-Audio: Whisper's encoder with the padding masked, and one token per two encoder frames."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import whisper
from mtmd.models.families.family import AudioFamily
from mtmd.models.families.settings_table import SettingsTable
from mtmd.projectors.stacking import MeanThenLinearHead

_START, _PAD, _END = "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"
_TENSORS = whisper.map_tower_tensors("audio_tower")
_WEIGHTS = WeightMap(
    _TENSORS
    | {
        "projector.norm": _TENSORS["tower.norm"],
        "projector.down": TensorMapping("multi_modal_projector.linear", "mm.a.fc"),
    }
)

FAMILY = AudioFamily(
    name="qwen2_audio",
    model_types=("qwen2_audio",),
    projector_type="qwen2a",
    settings=SettingsTable(
        whisper.TOWER,
        defaults={"mel_bins": 128},
        tensors=_WEIGHTS,
        padding="masked",
        rows_a_token=2,
        final_norm=False,
        head=MeanThenLinearHead,
    ),
    prefixes=("audio_tower.", "multi_modal_projector."),
    placeholder=_START + _PAD + _END,
    pad=_PAD,
    label="Audio {1}: ",
    prompt=lambda layout: [_START, layout.tokens, f"{_END}\n"],
)

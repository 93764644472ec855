"""Voxtral: Whisper's encoder over full 30-second windows, and an MLP over each 4 encoder frames."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.models.families import whisper
from mtmd.models.families.family import AudioFamily
from mtmd.models.families.settings_table import SettingsTable
from mtmd.projectors.stacking import StackedMlpHead

TENSORS = whisper.map_tower_tensors("audio_tower") | {
    "projector.up": TensorMapping("multi_modal_projector.linear_1", "mm.a.mlp.1"),
    "projector.down": TensorMapping("multi_modal_projector.linear_2", "mm.a.mlp.2"),
}
SETTINGS = SettingsTable(
    whisper.TOWER,
    defaults={"mel_bins": 128},
    supported={"projector_hidden_act": "gelu"},
    tensors=WeightMap(TENSORS),
    padding="kept",
    rows_a_token=4,
    head=StackedMlpHead,
    projector_width=lambda s: s.count_rows("projector.up.weight"),
)

FAMILY = AudioFamily(
    name="voxtral",
    model_types=("voxtral",),
    projector_type="voxtral",
    settings=SETTINGS,
    prefixes=("audio_tower.", "multi_modal_projector."),
    placeholder="[AUDIO]",
    pad="[AUDIO]",
    prompt=lambda layout: ["[BEGIN_AUDIO]", layout.tokens],
)

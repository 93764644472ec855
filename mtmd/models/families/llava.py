"""LLaVA 1.5: an intermediate CLIP layer over one square image, and an MLP."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import MOST_BLOCKS, Mode
from mtmd.errors import CheckpointError
from mtmd.models.families import clip
from mtmd.models.families.common import RESAMPLE
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.fixed import CentreCrop, Square
from mtmd.projectors.mlp import MlpHead

_ROOT, _FEATURE_LAYER = "vision_tower.vision_model", "clip.vision.feature_layer"
_TENSORS = clip.map_tower_tensors(_ROOT) | {
    "projector.mlp.up": TensorMapping("multi_modal_projector.linear_1", "mm.0"),
    "projector.mlp.down": TensorMapping("multi_modal_projector.linear_2", "mm.2"),
    "projector.row_end": TensorMapping("image_newline", "v.image_newline"),
}


def _build_weight_map(depth: int) -> WeightMap:
    return WeightMap(
        _TENSORS,
        ignored=("position_ids", "post_layernorm"),
        ignored_blocks=range(depth, MOST_BLOCKS),
        aliases=(
            (_ROOT, "vision_tower"),
            (_ROOT, "model.vision_tower"),
            ("v.image_newline", "model.image_newline"),
        ),
    )


def _read_modes(s: SettingsReader) -> tuple[int, ...]:
    """Truncate the tower after the block whose output feeds the projector."""
    if s.checkpoint.format == "gguf":
        if (layers := s["feature_layers"]) not in [(layer,) for layer in range(1, s["depth"] + 1)]:
            raise CheckpointError(f"{_FEATURE_LAYER} must name the output of one block, not {layers!r:.40}")
        return (Mode.FULL.value,) * int(layers[0])
    if type(layer := s["feature_layer"]) is not int or not 0 < abs(layer) <= s["depth"]:
        raise CheckpointError(f"vision_feature_layer must name the output of one block, not {layer!r:.40}")
    return (Mode.FULL.value,) * int(layer % (s["depth"] + 1))


def _read_activation(s: SettingsReader) -> object:
    if (activation := s["hidden_act"]) not in ("quick_gelu", "gelu"):
        raise CheckpointError(f"vision_config.hidden_act is {activation!r:.40}; expected quick_gelu or gelu")
    return "gelu" if s["uses_gelu"] else activation


def read_square(s: SettingsReader) -> Square:
    is_gguf = s.checkpoint.format == "gguf"
    return s.build_part(CentreCrop) if is_gguf else clip.read_crop(s.settings, s["image_size"])


SETTINGS = SettingsTable(
    clip.TOWER,
    supported={
        "vision_config.model_type": "clip_vision_model",
        "vision_feature_select_strategy": "default",
        "projector_hidden_act": "gelu",
        "preprocessor.do_pad": False,
    },
    tensors=_build_weight_map(MOST_BLOCKS),
    merge_size=1,
    sizing=read_square,
    side=Setting(
        saved_as=(
            "preprocessor.size.shortest_edge",
            "preprocessor.crop_size.height",
            "preprocessor.crop_size.width",
        ),
        read=lambda s: s["image_size"],
        write=lambda s: s["position_table"] * s["patch_size"],
    ),
    # llama.cpp pads images. A GGUF file exported by mtmd keeps cropping if its source did.
    shortest_edge=Setting(
        gguf="mtmd.shortest_edge", default=lambda s: s["side"] if RESAMPLE in s.settings.values else 0
    ),
    feature_layer=Setting("vision_feature_layer", default=-2, write=-1),
    feature_layers=Setting(
        gguf=_FEATURE_LAYER, default=lambda s: (s["depth"],), write=lambda s: (len(s["modes"]),)
    ),
    modes=_read_modes,
    activation=Setting("vision_config.hidden_act", read=_read_activation),
    head=MlpHead,
    out_width=lambda s: s.count_rows("projector.mlp.down.weight"),
    projector_bias=Setting(
        "multimodal_projector_bias", read=lambda s: s.has_tensor("projector.mlp.down.bias")
    ),
)

FAMILY = VlmFamily(
    name="llava",
    model_types=("llava",),
    projector_type="mlp",
    settings=SETTINGS,
    weights=lambda config: _build_weight_map(len(config.tower.modes)),
    prefixes=("vision_tower.", "multi_modal_projector."),
    placeholder="<image>",
    pad="<image>",
    prompt=lambda layout: [layout.tokens],
)

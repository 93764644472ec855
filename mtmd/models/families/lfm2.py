"""LFM2-VL: SigLIP 2's NaFlex tower over tiles and a thumbnail, a pixel shuffle and an MLP."""

from dataclasses import replace

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config
from mtmd.models.families import siglip
from mtmd.models.families.common import MAX_TILES, MIN_TILES, SCALE_FACTOR, read_position_table_side
from mtmd.models.families.family import VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.preprocess.overviews import TilesAndThumbnail
from mtmd.projectors.mlp import MlpHead
from mtmd.types import Layout, Overview, TileGrid

_TOWER, _PROJECTOR = "model.vision_tower.vision_model", "model.multi_modal_projector"
_WEIGHTS = WeightMap(
    siglip.map_tower_tensors(_TOWER)
    | {
        "tower.stem.conv.weight": TensorMapping(
            f"{_TOWER}.embeddings.patch_embedding.weight",
            "v.patch_embd.weight",
            einops_pattern="d c 1 y x -> d (y x c)",
        ),
        "projector.norm": TensorMapping(f"{_PROJECTOR}.layer_norm", "mm.input_norm"),
        "projector.mlp.up": TensorMapping(f"{_PROJECTOR}.linear_1", "mm.1"),
        "projector.mlp.down": TensorMapping(f"{_PROJECTOR}.linear_2", "mm.2"),
    },
    ignored=(".head.",),
    aliases=((_TOWER, "model.vision_tower"),),
)


def build_weight_map(config: Config) -> WeightMap:
    """llama.cpp's converter may count one block fewer than it writes."""
    return replace(_WEIGHTS, ignored_blocks=range(depth := len(config.tower.modes), depth + 1))


def build_prompt(layout: Layout) -> list[str | int]:
    parts: list[str | int] = ["<|image_start|>"]
    for segment in layout.segments:
        if isinstance(segment, TileGrid):
            for row, col in (divmod(tile, segment.tiles[1]) for tile in range(segment.grid.frames)):
                parts += f"<|img_row_{row + 1}_col_{col + 1}|>", segment.frame_tokens
        else:
            parts += "<|img_thumbnail|>" * isinstance(segment, Overview), segment.tokens
    return [*parts, "<|image_end|>"]


def _read_resample(s: SettingsReader) -> object:
    return {"bilinear": "bilinear_antialiased"}.get(name := str(s["resize_algo"]), name)


SETTINGS = SettingsTable(
    siglip.TOWER,
    defaults={"resample": _read_resample},
    supported={"projector_hidden_act": "gelu", "use_image_special_tokens": True},
    tensors=_WEIGHTS,
    resize_algo=Setting(
        gguf="clip.vision.image_resize_algo",
        default="bilinear",
        write=lambda s: s["resample"] if s["resample"] in ("bicubic", "lanczos") else None,
    ),
    merge_size=Setting("downsample_factor", SCALE_FACTOR, 2),
    sizing=TilesAndThumbnail,
    do_split=Setting("preprocessor.do_image_splitting", default=True),
    tile_size=Setting("preprocessor.tile_size", "clip.vision.preproc_tile_size", 512),
    min_tiles=Setting("preprocessor.min_tiles", MIN_TILES, 2, only_if="do_split", otherwise=1),
    max_tiles=Setting("preprocessor.max_tiles", MAX_TILES, 10, only_if="do_split", otherwise=1),
    keeps_overview=Setting("preprocessor.use_thumbnail", "mtmd.keeps_overview", True),
    min_image_tokens=Setting("preprocessor.min_image_tokens", "mtmd.min_image_tokens", 64),
    max_image_tokens=Setting("preprocessor.max_image_tokens", "mtmd.max_image_tokens", 256),
    max_pixels_tolerance=Setting(
        "preprocessor.max_pixels_tolerance",
        "clip.vision.preproc_max_pixels_tolerance",
        2.0,
        write=lambda s: float(s["max_pixels_tolerance"]),
    ),
    positions=Setting("vision_config.num_patches", write=lambda s: s["position_table"] ** 2),
    position_table=read_position_table_side,
    table_resize="bilinear_antialiased",
    head=MlpHead,
    out_width=lambda s: s.count_rows("projector.mlp.down.weight"),
    projector_width=Setting("projector_hidden_size", read=lambda s: s.count_rows("projector.mlp.up.weight")),
    projector_bias=Setting("projector_bias", read=lambda s: s.has_tensor("projector.mlp.up.bias")),
    norms_units=Setting("projector_use_layernorm", read=lambda s: s.has_tensor("projector.norm.weight")),
)

FAMILY = VlmFamily(
    name="lfm2",
    model_types=("lfm2_vl", "lfm2-vl"),
    projector_type="lfm2",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("vision_tower.", "multi_modal_projector."),
    placeholder="<image>",
    pad="<image>",
    prompt=build_prompt,
)

"""LLaVA-NeXT, or 1.6: LLaVA's tower over padded tiles, whose tokens are stitched into one grid."""

from dataclasses import replace

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.models.families import llava
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.preprocess.tiles import PaddedTiles

_PINPOINTS = "clip.vision.image_grid_pinpoints"


def _flatten(pairs: object) -> object:
    if isinstance(pairs, tuple) and all(isinstance(pair, list | tuple) for pair in pairs):
        return tuple(side for pair in pairs for side in pair)
    return pairs


SETTINGS = SettingsTable(
    llava.SETTINGS,
    supported={"use_image_newline_parameter": True, "preprocessor.do_pad": None},
    sizing=PaddedTiles,
    tile_size=lambda s: llava.read_square(s).side,
    pinpoints=Setting(
        "image_grid_pinpoints",
        default=([336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]),
        saved_as=("image_grid_pinpoints", "preprocessor.image_grid_pinpoints"),
        write=lambda s: list(zip(s["canvases"][::2], s["canvases"][1::2], strict=True)),
    ),
    canvases=Setting(gguf=_PINPOINTS, default=lambda s: _flatten(s["pinpoints"]), gguf_default=REQUIRED),
    ends_rows=True,
)

FAMILY = replace(
    llava.FAMILY,
    name="llava_next",
    model_types=("llava_next",),
    detectors={"llava": lambda checkpoint: bool(checkpoint.settings.get(_PINPOINTS, default=()))},
    settings=SETTINGS,
    prefixes=(*llava.FAMILY.prefixes, "image_newline"),
)

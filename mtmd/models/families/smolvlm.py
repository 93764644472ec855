"""SmolVLM and Idefics3: a SigLIP tower over square tiles."""

from mtmd.checkpoint.formats.interface import REQUIRED
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import Config, FrameSampler
from mtmd.media.timeline import Timeline
from mtmd.models.families import siglip
from mtmd.models.families.common import IMAGE_SIZE, LONGEST_EDGE, SCALE_FACTOR
from mtmd.models.families.family import OcrConfig, VlmFamily
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.preprocess.tiles import Tiles
from mtmd.projectors.mlp import PixelShuffleHead
from mtmd.tasks.markdown.doctags import convert_doctags
from mtmd.types import Layout, Segment, Size, TileGrid

_BOUNDARY = "<fake_token_around_image>"
# A Letter page would just need 4 x 4 tiles, where the model drops text that it reads in 4 x 3.
_DOCLING = OcrConfig("Convert this page to docling.", 2048, convert_doctags, max_side_ratio=3 / 4)
WEIGHTS = WeightMap(
    siglip.map_tower_tensors("model.vision_model")
    | {"projector.down": TensorMapping("model.connector.modality_projection.proj", "mm.model.fc")}
)


class SingleTileSampler(FrameSampler):
    fps = 1.0
    most_frames = 64

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        """Sample as SmolVLM2 does, which skips a long video's first and last second."""
        count = max(1, min(round(fps * timeline.duration), max_frames))
        if timeline.duration - 2 > self.most_frames * fps:
            return timeline.spread(count, *timeline.shown_at([1, timeline.duration - 1]))
        return timeline.spread(count)

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        tiles = config.preprocessing.sizing
        return tiles.shrink(config, tiles.plan(config, source, None), max_tokens=1)


def build_untiled_prompt(segment: Segment) -> list[str | int]:
    return [f"{_BOUNDARY}<global-img>", segment.frame_tokens, _BOUNDARY]


def build_prompt(layout: Layout) -> list[str | int]:
    parts: list[str | int] = []
    for segment in layout.segments:
        if isinstance(segment, TileGrid):
            rows, cols = segment.tiles
            for row in range(1, rows + 1):
                for col in range(1, cols + 1):
                    parts += [f"{_BOUNDARY}<row_{row}_col_{col}>", segment.frame_tokens]
                parts.append("\n")
            parts.append("\n")
        else:
            parts += build_untiled_prompt(segment) * segment.grid.frames
    return parts


SETTINGS = SettingsTable(
    siglip.TOWER,
    defaults={"width": 1152, "heads": 16, "patch_size": 32, "resample": "lanczos", "out_width": 4096},
    tensors=WEIGHTS,
    merge_size=Setting("scale_factor", SCALE_FACTOR, 2, gguf_default=REQUIRED),
    sizing=Tiles,
    tile_size=Setting("preprocessor.max_image_size.longest_edge", read=lambda s: s["image_size"]),
    do_split=Setting("preprocessor.do_image_splitting", default=True),
    longest_edge=Setting(
        "preprocessor.size.longest_edge",
        (LONGEST_EDGE, IMAGE_SIZE),
        default=4 * 364,
        only_if="do_split",
        otherwise=lambda s: s["image_size"],
    ),
    video=SingleTileSampler,
    head=PixelShuffleHead,
)

FAMILY = VlmFamily(
    name="smolvlm",
    model_types=("idefics3",),
    projector_type="idefics3",
    settings=SETTINGS,
    prefixes=("model.vision_model.", "model.connector."),
    video_as_images=True,
    placeholder="<image>",
    pad="<image>",
    prompt=build_prompt,
    ocr=lambda _, is_token: _DOCLING if is_token("<doctag>") else None,
)

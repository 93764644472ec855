"""A sheet that shows how a tower sees a picture: its tokens, a patch's reach, and the embeddings."""

import math
from collections.abc import Collection
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from mtmd.config import Config, Mode
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.output import Kind, write_whole
from mtmd.preprocess.batch import pack_frames
from mtmd.preprocess.patches import Patches, frames_of
from mtmd.types import Segment, StitchedTiles

_LONGER_SIDE, _LEAST_WIDTH, _MARGIN, _CAPTION = 560, 400, 12, 28
_BLOCKS: dict[int, str] = {
    Mode.ROW_WINDOW: "a row block",
    Mode.COLUMN_WINDOW: "a column block",
    Mode.SQUARE_WINDOW: "a window block",
    Mode.FULL: "a full block",
}


def draw(patches: Patches, tokens: Tensor, config: Config) -> Image.Image:
    """Draw the patches of one segment."""
    segment, settings = patches.layout.main, config.preprocessing
    side, (rows, cols) = settings.patch_size, segment.shape
    pixels = rearrange(patches.pixels, "n (c t y x) -> t n y x c", c=3, y=side, x=side)[0]
    picture = _panel(pixels * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean), segment)
    size = "{} x {}".format(*segment.size)
    panels = {f"{size} pixels as {cols} x {rows} tokens": _ruled(picture, rows, cols)}

    query, frame = _middle_patch(segment), segment.grid.rows * segment.grid.cols
    reaches = pack_frames(frames_of(patches, config)[:1], config, torch.device("cpu")).metadata_by_mode
    for mode in sorted(set(config.tower.modes) - {Mode.FULL}) or [Mode.FULL]:
        seen = reached(reaches[mode], query)[config.tower.stem.leading_tokens :][:frame]
        caption = f"In {_BLOCKS[mode]}, the red patch sees {int(seen.sum())} patches"
        panels[caption] = _lit(picture, seen, query, segment)

    shown = rows * cols
    if isinstance(segment, StitchedTiles):  # the padding has no tokens, and stays black
        is_tile = (places := torch.tensor(segment.order)) < shown
        colours = torch.zeros(shown, 3).index_copy(0, places[is_tile], main_components(tokens)[is_tile])
    else:
        colours = main_components(tokens[:shown])
    cells = colours.repeat_interleave(config.unit_patches, dim=0)[:, None, None]
    panels["The embeddings' three main components as colours"] = _panel(cells, segment)
    return _sheet(panels)


def reached(reach: AttentionMetadata, query: int) -> Tensor:
    """Return one row of the mask, in row order, without building the rest."""
    start, stop = reach.spans[:, reach.inverse_permutation[query]]
    return reach.inverse_permutation.ge(start) & reach.inverse_permutation.lt(stop)


def main_components(values: Tensor) -> Tensor:
    """Return [tokens, 3] from 0 to 1. Only directions count, or a few long rows would set the colours."""
    centred = torch.nn.functional.normalize(values, dim=1)
    centred = centred - centred.mean(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        scores = torch.pca_lowrank(centred, q=min(8, *centred.shape), niter=4)[0][:, :3]
    low, high = scores.quantile(torch.tensor([0.02, 0.98]), dim=0)
    colours = ((scores - low) / (high - low).clamp(min=1e-6)).clamp(0, 1)
    return torch.nn.functional.pad(colours, (0, 3 - colours.shape[1]))


def _middle_patch(segment: Segment) -> int:
    rows, cols = segment.frame_shape
    return (rows // 2 * cols + cols // 2) * segment.merge_size**2


def _panel(cells: Tensor, segment: Segment) -> Image.Image:
    """Put [patches, y, x, colour] from 0 to 1 in their places, at the panel's size."""
    (down, across), unit = segment.tiles, segment.merge_size
    canvas = rearrange(
        cells[: down * across * segment.grid.rows * segment.grid.cols],
        "(down across row col dy dx) y x c -> (down row dy y) (across col dx x) c",
        down=down,
        across=across,
        row=segment.grid.rows // unit,
        dy=unit,
        dx=unit,
    )
    image = Image.fromarray((canvas * 255).round().clamp(0, 255).to(torch.uint8).numpy())
    width, height = (max(1, round(side * _LONGER_SIDE / max(image.size))) for side in image.size)
    return image.resize((width, height), Image.Resampling.NEAREST if cells.shape[1] == 1 else None)


def _ruled(picture: Image.Image, rows: int, cols: int) -> Image.Image:
    ruled, (width, height) = picture.copy(), picture.size
    pen, ink = ImageDraw.Draw(ruled, "RGBA"), (255, 255, 255, 130)
    for y in (round(row * height / rows) for row in range(1, rows)):
        pen.line((0, y, width, y), ink)
    for x in (round(col * width / cols) for col in range(1, cols)):
        pen.line((x, 0, x, height), ink)
    return ruled


def _lit(picture: Image.Image, seen: Tensor, query: int, segment: Segment) -> Image.Image:
    """Dim what the query does not see, and paint it red."""
    cover = torch.zeros(math.prod(segment.grid), 1, 1, 4)
    cover[..., 3] = 0.72
    cover[: len(seen)][seen] = 0
    cover[query] = torch.tensor([1.0, 0.0, 0.0, 1.0])
    return Image.alpha_composite(picture.convert("RGBA"), _panel(cover, segment).resize(picture.size))


def _sheet(panels: dict[str, Image.Image]) -> Image.Image:
    width, height = next(iter(panels.values())).size
    step_x, step_y = max(width, _LEAST_WIDTH) + _MARGIN, height + _CAPTION + _MARGIN
    cols = 3 if len(panels) == 3 else 2
    sheet = Image.new(
        "RGB", (_MARGIN + cols * step_x, _MARGIN + math.ceil(len(panels) / cols) * step_y), "white"
    )
    for number, (caption, panel) in enumerate(panels.items()):
        x, y = _MARGIN + number % cols * step_x, _MARGIN + number // cols * step_y
        ImageDraw.Draw(sheet).text((x, y), caption, "black", ImageFont.load_default(16))
        sheet.paste(panel, (x, y + _CAPTION))
    return sheet


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        return b"tEXtSoftware\0mtmd" in file.read(64)


def save_plot(plot: Image.Image, path: str, *, reads: Collection[str]) -> None:
    """Write a PNG with the mark that lets a later plot replace it."""
    (info := PngInfo()).add_text("Software", "mtmd")
    with write_whole(path, Kind("a plot that mtmd drew", _is_plot), reads=reads) as draft:
        plot.save(draft, "PNG", pnginfo=info)

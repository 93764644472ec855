"""Seeing the tokens: their boxes in the source, and `mtmd inspect --plot`."""

import numpy as np
import pytest
import torch
from PIL import Image

import mtmd
from mtmd.cli import plot
from mtmd.kernels.reference import build_dense_mask
from mtmd.preprocess.batch import pack_frames
from tests.support import WIDE, noise

COLOUR = 40, 160, 200


@pytest.mark.parametrize("name", ["qwen25vl", "kimik25", "smolvlm"])
def test_a_token_holds_the_pixels_of_its_box(tiny, name):
    """Red rises to the right and green downwards, so a token's mean colour tells where it came from."""
    encoder, (width, height) = mtmd.load(tiny(name)[0]), (701, 333)
    across, down = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    picture = np.stack([across, down, np.ones_like(down)], axis=2)
    embedding, config = encoder.encode(picture), encoder.config
    levels = encoder.preprocess(picture).pixels.view(len(embedding), -1, 3, config.patch_size**2).mean((1, 3))
    for token, (red, green, blue) in enumerate(
        levels * torch.tensor(config.image_std) + torch.tensor(config.image_mean)
    ):
        left, top, right, bottom = embedding.token_box(token)
        centre = float(red / blue * width), float(green / blue * height)  # padding is black, and lacks blue
        assert ((left + right) / 2, (top + bottom) / 2) == pytest.approx(centre, abs=2)


def test_a_box_goes_back_to_the_source(encoder):
    embedding = encoder.encode(noise(1280, 320), max_tokens=100)
    assert embedding.resized_size == (640, 160)
    assert embedding.source_box((10, 20, 300, 999)) == (20, 40, 600, 320)
    for wrong in (lambda: embedding.token_box(100), lambda: embedding.source_box((1, 2))):
        with pytest.raises(mtmd.MediaError):
            wrong()


def test_the_reach_that_is_drawn_is_the_reference_mask(encoder):
    for reach in pack_frames(
        [encoder.preprocess(WIDE)], encoder.config, torch.device("cpu")
    ).metadata_by_mode.values():
        for query in (0, 101, len(reach.permutation) - 1):
            assert plot.reached(reach, query).equal(build_dense_mask(reach)[query])


def panels_of(sheet):
    """Cut a sheet at its white margins, and leave out the captions, which never fill their box."""
    is_ink, found = (sheet != 255).any(axis=2), []
    for top, bottom in runs(is_ink.any(axis=1)):
        for left, right in runs(is_ink[top:bottom].any(axis=0)):
            if max(bottom - top, right - left) >= 560:
                found.append(sheet[top:bottom, left:right].astype(int))
    return found


def runs(flags):
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


@pytest.mark.parametrize("size", [(400, 250), (1, 1), (3000, 8)])
@pytest.mark.parametrize("name", ["mimovl", "qwen25vl", "smolvlm"])
def test_plot(shell, source, tmp_path, name, size):
    """The picture is one colour, so each patch of a panel is that, or dimmed, or the red query."""
    Image.new("RGB", size, COLOUR).save(picture := tmp_path / "a.png")
    flags = "--plot", tmp_path / "out.png", "--image-max-tokens", 100
    assert shell("mtmd", "inspect", source(name), picture, *flags)[0] == 0
    ruled, *reaches, components = panels_of(np.asarray(Image.open(tmp_path / "out.png")))
    embedding = mtmd.load(source(name)).encode(picture, max_tokens=100)
    down, across = embedding.tiles or (1, 1)
    rows, cols = down * embedding.grid.rows, across * embedding.grid.cols
    assert components.shape == ruled.shape
    assert ruled.shape[:2] == pytest.approx(np.array([rows, cols]) * 560 / max(rows, cols), abs=1)

    is_line = (np.abs(ruled - COLOUR) > 2).any(axis=2)
    assert [len(runs(is_line.all(axis=axis))) for axis in (1, 0)] == [rows // 2 - 1, cols // 2 - 1]

    def at_patch_centres(panel):
        y, x = (
            ((np.arange(n) + 0.5) * side / n).astype(int)
            for n, side in zip((rows, cols), panel.shape, strict=False)
        )
        return panel[y[:, None], x]

    query = embedding.grid.rows // 4 * 2, embedding.grid.cols // 4 * 2
    for panel, expected in zip(
        map(at_patch_centres, reaches), seen_from(query, name, rows, cols), strict=True
    ):
        is_red, is_lit = (np.abs(panel - colour).max(axis=2) < 30 for colour in ((255, 0, 0), COLOUR))
        assert np.argwhere(is_red).tolist() == [list(query)]
        assert np.array_equal(is_lit | is_red, expected)


def seen_from(query, name, rows, cols):
    """Return a mask of the patches in reach for each kind of block, from the models' descriptions."""
    y, x = np.indices((rows, cols))
    if name != "mimovl":  # a window of 112 pixels and a tile of 128 are both 8 patches
        return [(y // 8 == query[0] // 8) & (x // 8 == query[1] // 8)]
    units = y // 2 * (cols // 2) + x // 2, x // 2 * (rows // 2) + y // 2
    places = [4 * unit + 2 * (y % 2) + x % 2 for unit in units]
    return [np.abs(place - place[query]) <= 64 for place in places]


def test_alike_tokens_get_alike_colours():
    kinds = torch.randn(4, 50, generator=(generator := torch.Generator().manual_seed(0)))
    lengths = 1 + 99 * torch.rand(80, 1, generator=generator)
    colours = plot.main_components(kinds.repeat(20, 1) * lengths).view(20, 4, 3)
    assert colours.std(dim=0).max() < 0.01
    assert torch.pdist(colours[0]).min() > 0.5


@pytest.mark.parametrize("name", ["minicpm", "llava_next"])
def test_a_tiled_picture_is_drawn_by_its_tiles(shell, source, tmp_path, monkeypatch, name):
    captions, sheet = [], plot._sheet
    monkeypatch.setattr(plot, "_sheet", lambda panels: captions.extend(panels) or sheet(panels))
    noise(900, 500).save(picture := tmp_path / "a.png")
    assert shell("mtmd", "inspect", source(name), picture, "--plot", tmp_path / "out.png")[0] == 0
    embedding = mtmd.load(source(name)).encode(picture)
    assert embedding.tiles
    assert captions[0].startswith("{} x {} pixels".format(*embedding.resized_size))

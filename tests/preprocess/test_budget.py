"""A token budget means the same in every family."""

import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mtmd
from mtmd.preprocess.budget import Budget
from tests.support import CAT, INPUTS, needs, noise, relative_error
from tests.tools.media import numbered_frame, write_video

FAMILIES = ["mimovl", "qwen25vl", "qwen3vl", "kimik25", "smolvlm"]
SIDES = st.one_of(st.integers(1, 100), st.integers(1, 4000))


@pytest.fixture(scope="module", params=FAMILIES)
def any_encoder(request, source):
    return mtmd.load(source(request.param))


@pytest.mark.filterwarnings("ignore:smolvlm cannot enlarge")
@given(size=st.tuples(SIDES, SIDES), tokens=st.integers(48, 12_000), frames=st.sampled_from([0, 0, 3]))
def test_the_maximum_only_shrinks_and_the_minimum_is_reached(any_encoder, size, tokens, frames):
    picture = Image.new("RGB", size)
    media = mtmd.Video([picture] * frames) if frames and any_encoder.config.preprocessing.video else picture
    usual, limited = any_encoder.count_tokens(media), any_encoder.count_tokens(media, max_tokens=tokens)
    assert limited == usual if usual <= tokens else limited <= tokens
    assert any_encoder.count_tokens(media, min_tokens=2 * tokens, max_tokens=tokens) <= tokens
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        enlarged = any_encoder.count_tokens(media, min_tokens=tokens)
    assert len(caught) == (enlarged < tokens)
    assert enlarged >= tokens or any_encoder.config.tile_size  # its prompt can name only so many tiles


def test_enlarging_has_a_bound(any_encoder):
    with pytest.warns(UserWarning, match="cannot enlarge a picture to 1000000000 tokens"):
        assert any_encoder.count_tokens(CAT, min_tokens=10**9) < 17_000


def test_an_item_is_planned_once_unless_it_turns_out_to_be_on_its_side(encoder, monkeypatch):
    planned, lay_out = [], Budget.lay_out
    monkeypatch.setattr(Budget, "lay_out", lambda *given: planned.append(given[-1]) or lay_out(*given))
    medias = [CAT, noise(90, 70), INPUTS / "exif-6.jpg"]
    results = list(encoder.encode_many(medias, max_tokens=20))
    assert planned == [(451, 300), (90, 70), results[2].source_size[::-1], results[2].source_size]
    for media, result in zip(medias, results, strict=True):
        assert relative_error(result, encoder.encode(media, max_tokens=20)) < 1e-5


@needs("av")
@pytest.mark.parametrize("name", ["mimovl", "qwen25vl", "qwen3vl", "smolvlm"])
def test_a_file_loses_frames_only_over_the_budget_and_with_a_warning(source, tmp_path, name):
    """With the published limits, Qwen3-VL's frames may be smaller than its least picture."""
    encoder = mtmd.load(source(name), overrides={"min_pixels": 65536} if name == "qwen3vl" else None)
    video = mtmd.Video(write_video(tmp_path / "a.mp4", map(numbered_frame, range(100))))
    usual = encoder.encode(video)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert encoder.encode(video, max_tokens=len(usual)).layout == usual.layout
    with pytest.warns(UserWarning, match="a budget of 16 tokens") as caught:
        left = len(set(encoder.encode(video, max_tokens=16).timestamps))
    assert f"leaves {left} of its {len(set(usual.timestamps))} frames" in str(caught[0].message)


def test_a_folder_from_when_the_maximum_lifted_the_limit_goes_on_that_way(shell, tiny, tmp_path):
    """The first release gave this picture 576 tokens. The model's own limit is 256."""

    def tokens(name):
        noise(1024, 1024, seed=ord(name[0])).save(tmp_path / name)
        flags = "-m", tiny("qwen3vl")[0], "-o", tmp_path / "out", "--image-max-tokens", 600
        assert shell("mtmd", "embed", tmp_path / name, *flags)[0] == 0
        return len(mtmd.open_embeddings(tmp_path / "out")[tmp_path / name])

    assert tokens("a.png") == tokens("b.png") == 256
    manifest = json.loads((tmp_path / "out" / "mtmd.json").read_text())
    manifest["version"] = 1
    (tmp_path / "out" / "mtmd.json").write_text(json.dumps(manifest))
    assert tokens("c.png") == tokens("d.png") == 576

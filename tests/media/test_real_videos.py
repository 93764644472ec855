"""Clips as recorders, editors and other servers' clients make them."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageCms

import mtmd
from mtmd.media.decoding import ReadOptions
from mtmd.media.video import open_clip
from tests.support import INPUTS, level_gap, needs, noise
from tests.tools.media import number_of, numbered_frame, saved, write_video

pytestmark = needs("av")


def clip_of(source):
    return open_clip(mtmd.Video(source), ReadOptions())


@pytest.mark.parametrize("starts", [(0, 0, 0), (100, 0, 50), (0, 900, 3), (0, 1.2, 2.4)])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mpg", "mpeg2video"), ("a.ts", "mpeg2video"), ("a.ts", "libx264")]
)
def test_streams_put_end_to_end(tmp_path, name, codec, starts):
    data = b""
    for part, start in enumerate(starts):
        frames = map(numbered_frame, range(30 * part, 30 * part + 30))
        options = {"output_ts_offset": str(start + 1)}
        path = write_video(tmp_path / name, frames, 25, codec=codec, options=options, settings={"bf": "2"})
        data += path.read_bytes()
    clip = clip_of(data)
    assert clip.timeline.times == pytest.approx(np.arange(90) / 25)
    for indexes in (range(90), [3, 45, 89]):
        assert list(map(number_of, clip.frames(indexes))) == list(indexes)


@pytest.mark.parametrize("frames_between", ["0", "2"])
def test_a_long_pause_in_one_stream_is_kept(tmp_path, frames_between):
    times = [*range(0, 400, 40), *range(30_000, 30_400, 40)]
    settings = {"bf": frames_between, "sc_threshold": "0"}
    path = write_video(tmp_path / "a.ts", map(numbered_frame, range(20)), 25, times=times, settings=settings)
    clip = clip_of(path)
    assert clip.timeline.times * 1000 == pytest.approx(times)
    assert list(map(number_of, clip.frames(range(20)))) == list(range(20))


def test_a_transport_stream_with_a_hole_is_refused(tmp_path):
    data = write_video(tmp_path / "a.ts", (noise(64, 64, seed) for seed in range(20))).read_bytes()
    hole = len(data) // 376 * 188
    with pytest.raises(mtmd.MediaError, match="damaged"):
        clip_of(data[:hole] + data[hole + 3 * 188 :])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("params", ["intra-refresh=1:keyint=12", "open-gop=1:keyint=12:bframes=3"])
def test_key_frames_that_cannot_be_started_from(tmp_path, name, params):
    frames = (numbered_frame(number, (256, 64)) for number in range(80))
    clip = clip_of(write_video(tmp_path / name, frames, settings={"x264-params": f"{params}:scenecut=0"}))
    for step in (1, 5, 13, 37):
        assert list(map(number_of, clip.frames(range(0, 80, step)))) == list(range(0, 80, step))


def test_sound_may_outlast_the_picture():
    clip = clip_of(INPUTS / "reported" / "longer-sound.wmv")
    assert (len(list(clip.frames(range(20)))), clip.timeline.duration) == (20, 2)


@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_cut_wmv_is_refused(tmp_path, share):
    frames = (noise(64, 64, seed) for seed in range(400))
    data = write_video(tmp_path / "a.wmv", frames, codec="wmv2", settings={"g": "9"}).read_bytes()
    with pytest.raises(mtmd.MediaError, match="truncated"):
        clip_of(data[: int(len(data) * share)])


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_alpha_is_laid_on_white(codec):
    import av

    with av.open(file := io.BytesIO(), "w", format="webm") as container:
        stream = container.add_stream(codec, rate=10, options={"auto-alt-ref": "0", "g": "5"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 128, 64, "yuva420p"
        for number in range(20):  # all black, so that the number is in the alpha alone
            pixels = np.zeros((64, 128, 4), np.uint8)
            pixels[..., 3] = 255 - np.asarray(numbered_frame(number))[..., 0]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgba")))
        container.mux(stream.encode())
    assert list(map(number_of, clip_of(file).frames([1, 2, 13, 19]))) == [1, 2, 13, 19]


def test_the_reported_clip_with_alpha():
    [frame] = clip_of(INPUTS / "reported" / "alpha-vp9.webm").frames([7])
    expected = Image.open(INPUTS / "reported" / "expected" / "alpha-vp9.webm.png").convert("RGB")
    assert level_gap(frame, expected).mean() < 1


def test_an_unknown_codec_is_unsupported(tmp_path):
    data = write_video(tmp_path / "a.mkv", [noise(64, 64)]).read_bytes()
    with pytest.raises(mtmd.MediaError, match="codec is unsupported"):
        clip_of(data.replace(b"V_MPEG4/ISO/AVC", b"V_MPEG9/ISO/XYZ"))


def test_vllms_list_of_frames(encoder):
    jpegs = [saved(numbered_frame(number), "JPEG") for number in range(3)]
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(jpeg).decode() for jpeg in jpegs)
    assert list(map(number_of, clip_of(url).frames(range(3)))) == [0, 1, 2]
    with pytest.raises(mtmd.MediaError, match="no frames"):
        mtmd.Video("data:video/jpeg;base64,")


def test_a_generators_frames_follow_the_encoders_options(tiny_gguf, encoder):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    data = saved(Image.new("RGB", (96, 96), "red"), "PNG", icc_profile=red_for_blue)
    video = mtmd.Video(Image.open(io.BytesIO(data)) for _ in range(2))
    for reader, colour in ((encoder, "blue"), (mtmd.load(tiny_gguf, to_srgb=False), "red")):
        expected = reader.preprocess(mtmd.Video([Image.new("RGB", (96, 96), colour)] * 2))
        assert (reader.preprocess(video).pixels - expected.pixels).abs().max() < 0.05
    with pytest.raises(mtmd.MediaError, match="over the limit of 9,000"):
        mtmd.load(tiny_gguf, max_image_pixels=9000).encode(video)

import json
import pickle
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from einops import rearrange
from PIL import Image, ImageSequence

import mtmd
from mtmd.media.timeline import Timeline
from mtmd.models.families import smolvlm, smolvlm2
from mtmd.preprocess.batch import pack_frames
from mtmd.preprocess.budget import Budget
from tests.support import (
    CAT,
    GOLDEN,
    INPUTS,
    SMOLVLM2,
    WIDE,
    build_prompt_tokens,
    level_gap,
    needs,
    noise,
    relative_error,
)
from tests.tools import make_mimovl
from tests.tools.media import number_of, numbered_frame, write_video

pytestmark = needs("av")


def numbered(path, count, fps=10, **options):
    return write_video(path, map(numbered_frame, range(count)), fps, **options)


def seen(encoder, video, **budget):
    """Return the frames that the tower would get, and their timestamps."""
    item = encoder.preprocess.open(video, Budget(**budget))
    return list(item.clip.frames(item.indexes)), item.layout.main.timestamps


def test_two_equal_frames_give_the_still_pictures_embeddings(encoder):
    for frames in ([WIDE, WIDE], [WIDE]):
        assert relative_error(encoder.encode(mtmd.Video(frames)), encoder.encode(WIDE)) < 1e-5


@pytest.mark.parametrize("form", ["tiny.gguf", "tiny"])
def test_a_pair_of_frames_matches_a_true_conv3d(tiny_files, form):
    encoder, frames = (
        mtmd.load(tiny_files / form, precision="float32"),
        [noise(160, 96, seed) for seed in (1, 2)],
    )
    levels = torch.from_numpy(np.stack(frames)) / 255
    clip = rearrange(
        (levels - torch.tensor(make_mimovl.MEAN)) / torch.tensor(make_mimovl.STD), "t h w c -> c t h w"
    )
    kernel = make_mimovl.make_weights(make_mimovl.SIZES["tiny"], 0, False)["patch_embed.proj.weight"].float()
    convolved = torch.nn.functional.conv3d(clip, kernel, stride=(2, 16, 16))
    expected = rearrange(convolved, "d 1 (row dy) (col dx) -> (row col dy dx) d", dy=2, dx=2)
    batch = pack_frames([encoder.preprocess(mtmd.Video(frames))], encoder.config, encoder.device)
    assert relative_error(encoder._pipeline.runner.model.tower.stem(batch).cpu(), expected) < 1e-5


def test_each_pair_is_attended_alone_and_an_odd_frame_is_repeated(encoder):
    a, b, c = (noise(320, 224, seed) for seed in range(3))
    video = mtmd.Video(np.stack([a, b, c]), fps=2)
    expected = torch.cat([encoder.encode(mtmd.Video([a, b])).values, encoder.encode(c).values])
    for media in (video, pickle.loads(pickle.dumps(encoder.preprocess(video)))):
        embedding = encoder.encode(media)
        assert (embedding.grid, embedding.timestamps) == ((2, 14, 20), (0, 0.5, 1, 1))
        assert relative_error(embedding, expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.ts", "libx264"),
        ("a.flv", "libx264"),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_one_frame_a_second_in_any_container(encoder, tmp_path, name, codec):
    frames, timestamps = seen(encoder, mtmd.Video(numbered(tmp_path / name, 120, codec=codec)))
    expected = np.linspace(0, 119, 12).astype(int).tolist()
    assert list(map(number_of, frames)) == expected
    assert timestamps == pytest.approx([number / 10 for number in expected])


@pytest.mark.parametrize(
    ("count", "fps", "used"), [(1, None, 1), (5, None, 5), (30, None, 8), (30, 5, 15), (30, 99, 30)]
)
def test_how_many_frames(encoder, tmp_path, count, fps, used):
    video = mtmd.Video(numbered(tmp_path / "a.mp4", count), fps=fps)
    embedding = encoder.encode(video)
    assert (len(set(embedding.timestamps)), embedding.grid.frames) == (used, (used + 1) // 2)
    assert encoder.count_tokens(video) == len(embedding)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_is_sampled_by_time(encoder, tmp_path, name):
    times = [*range(0, 2000, 20), *range(2000, 12001, 500)]
    frames, timestamps = seen(encoder, mtmd.Video(numbered(tmp_path / name, len(times), times=times)))
    assert timestamps == pytest.approx([times[number_of(frame)] / 1000 for frame in frames])
    assert np.abs(np.array(timestamps) - np.linspace(0, 12, 12)).max() < 0.5


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_tag_is_followed(encoder, tmp_path, degrees, mirrored):
    stored = mtmd.read_image(CAT).resize((160, 96))
    path = write_video(
        tmp_path / "a.mp4", [stored], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    shown = stored.rotate(degrees, expand=True)
    [frame], _ = seen(encoder, mtmd.Video(path))
    assert (
        level_gap(frame, shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown).mean() < 4
    )


def test_pixels_that_are_not_square_are_stretched(encoder, tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert encoder.encode(mtmd.Video(numbered(tmp_path / "a.mp4", 2, prepare=widen))).source_size == (256, 64)


def test_an_hour_under_a_budget_decodes_as_it_goes(encoder, tmp_path):
    video = mtmd.Video(numbered(tmp_path / "a.mp4", 3600, fps=1, settings={"preset": "ultrafast"}))
    assert encoder.count_tokens(video) == 1800 * 8
    frames, timestamps = seen(encoder, video, max_tokens=100)
    assert list(map(number_of, frames)) == list(timestamps) == np.linspace(0, 3599, 24).astype(int).tolist()
    assert next(encoder.preprocess.open(video, Budget()).patches()).grid.frames == 1


@pytest.mark.parametrize("most", [1, 7, 40, 100])
def test_the_budget_covers_the_whole_clip(encoder, most):
    video = mtmd.Video(GOLDEN / "cat-rocket.mp4")
    assert most / 2 < len(encoder.encode(video, max_tokens=most, min_tokens=500)) <= most


@pytest.mark.parametrize("kind", ["gif", "webp", "png"])
def test_an_animation_is_a_video(encoder, tmp_path, kind):
    first, *rest = map(numbered_frame, range(4))
    first.save(
        path := tmp_path / f"a.{kind}", save_all=True, append_images=rest, duration=[100, 2000, 100, 300]
    )
    frames, timestamps = seen(encoder, mtmd.Video(path))
    assert (list(map(number_of, frames)), timestamps) == ([0, 1, 2, 3], (0, 0.1, 2.1, 2.2))


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_cut_off_file_is_refused(encoder, tmp_path, name, options):
    frames = (noise(64, 64, seed) for seed in range(60))
    data = write_video(tmp_path / name, frames, options=options).read_bytes()
    with pytest.raises(mtmd.MediaError, match="truncated"):
        encoder.encode(mtmd.Video(data[: len(data) // 2]))


@pytest.mark.parametrize(
    ("make", "budget", "cause"),
    [
        (lambda: mtmd.Video("absent.mp4"), None, "no such file"),
        (lambda: mtmd.Video(b""), None, "empty"),
        (lambda: mtmd.Video(b"#EXTM3U\n#EXTINF:1,\nother.ts\n"), None, "not a video"),
        (lambda: mtmd.Video([]), None, "no frames"),
        (lambda: mtmd.Video([CAT], fps=0), None, "fps"),
        (lambda: mtmd.Video(np.zeros((9, 9, 3), np.uint8)), None, "four dimensions"),
        (lambda: mtmd.Video([CAT, WIDE]), None, "frame 1 of the video is 320 x 224"),
        (lambda: mtmd.Video([CAT] * 9), 4, "at least 5 for a clip of 9 frames"),
        (lambda: GOLDEN / "cat-rocket.mp4", None, "mtmd.Video"),
    ],
)
def test_refusals(encoder, make, budget, cause):
    with pytest.raises(mtmd.MediaError, match=cause):
        encoder.encode(make(), max_tokens=budget)


def test_a_clip_that_breaks_on_the_way_spoils_no_neighbour(encoder):
    broken, picture = encoder.encode_many([mtmd.Video([CAT, CAT, WIDE]), WIDE], on_error="yield")
    assert isinstance(broken, mtmd.MediaError)
    assert relative_error(picture, encoder.encode(WIDE)) < 1e-5


def test_a_missing_extra_gives_the_install_command(encoder, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(mtmd.MediaError, match=r"pip install .*\[video\]"):
        encoder.encode(mtmd.Video(GOLDEN / "cat-rocket.mp4"))


@needs("llama_cpp")
def test_mimos_prompt_has_each_pairs_time(mimo_chat, encoder, tmp_path):
    encoder.encode(mtmd.Video([noise(128, 64)] * 3, fps=1 / 35.4)).save(tmp_path / "saved")
    entries = build_prompt_tokens(mimo_chat, "Hi", mtmd.Embedding.load(tmp_path / "saved"))
    text = mimo_chat._reply_generator.backend.tokenizer.detokenize(
        [e if isinstance(e, int) else ord("#") for e in entries]
    )
    pair = "<|vision_start|>########<|vision_end|>"
    assert f"user\n<|mimo_video_start|>00:00{pair}01:10{pair}<|mimo_video_end|>Hi<|im_end|>" in text


@needs("llama_cpp")
def test_the_commands_take_a_clip(shell, mimo_chat, encoder, tiny_gguf, text_gguf, tmp_path):
    path, flags = GOLDEN / "cat-rocket.mp4", ("--precision", "float32", "--video-fps", 3)
    video = mtmd.Video(path, fps=3)
    shell("mtmd", "embed", path, "-m", tiny_gguf, "-o", tmp_path / "x.npy", *flags)
    assert relative_error(np.load(tmp_path / "x.npy"), encoder.encode(video)) < 1e-5
    reply = mimo_chat.generate("What happens?", video, max_new_tokens=6)
    for given in ([path], ["--video", path]):
        models = "-m", text_gguf, "--mmproj", tiny_gguf, "--temp", 0, "-n", 6
        _, out, err = shell("mtmd-cli", *given, "What happens?", *models, *flags)
        assert (out, int(err.split()[0])) == (f"{reply.text}\n", reply.prompt_tokens)


@pytest.fixture(scope="module")
def recorded():
    return json.loads((GOLDEN / "smolvlm2.json").read_text())


def test_smolvlm2_chooses_its_processors_frames(recorded):
    rule = smolvlm.SingleTileSampler()
    for count, fps, expected in recorded["choices"]:
        assert (
            rule.choose(Timeline(np.arange(count) / fps, count / fps), rule.fps, rule.most_frames) == expected
        )


def test_counts_in_words():
    words = [smolvlm2.spell_number(count) for count in (1, 13, 40, 64, 100, 121)]
    assert words == ["one", "thirteen", "forty", "sixty-four", "one hundred", "one hundred and twenty-one"]


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm2_gives_its_own_processors_prompt_and_answer(recorded):
    chat, answers = mtmd.load_chat(SMOLVLM2, precision="float32"), set()
    for name in ("cat-rocket", "rocket-cat"):
        video, expected = mtmd.Video(GOLDEN / f"{name}.mp4"), recorded[name]
        patches = chat.encoder.preprocess(video)
        assert [round(second * 10) for second in patches.layout.main.timestamps] == expected["frames"]
        pattern = "(t row col dy dx) (c y x) -> t c (row dy y) (col dx x)"
        frames = rearrange(patches.pixels, pattern, row=8, col=8, dy=4, dx=4, y=16, x=16)[..., ::32, ::32]
        assert level_gap((frames * 127.5 + 127.5).round(), np.load(GOLDEN / f"{name}-pixels.npy")).max() <= 2
        entries = build_prompt_tokens(chat, recorded["question"], video)
        assert [entry if isinstance(entry, int) else 49190 for entry in entries] == expected["prompt"]
        answers.add(answer := chat.generate(recorded["question"], video, max_new_tokens=24).text)
        assert answer == expected["answer"]
    assert len(answers) == 2


@pytest.mark.hub
def test_the_default_model_takes_a_video_as_untiled_frames(smolvlm_chat):
    def shape(entries):
        return [entry if isinstance(entry, int) else None for entry in entries]

    as_video = build_prompt_tokens(smolvlm_chat, "What?", mtmd.Video(GOLDEN / "cat-rocket.mp4"))
    assert shape(as_video) == shape(build_prompt_tokens(smolvlm_chat, "What?", [CAT] * 4, max_tokens=64))


def test_an_iterator_may_reuse_its_frame(encoder):
    with Image.open(INPUTS / "animated.gif") as gif:
        copies = [frame.copy() for frame in ImageSequence.Iterator(gif)]
        reused = mtmd.Video(ImageSequence.Iterator(gif), fps=Fraction(30000, 1001))
    assert encoder.preprocess(reused).pixels.equal(encoder.preprocess(mtmd.Video(copies)).pixels)


@needs("av")
def test_a_fork_after_another_thread_has_decoded_does_not_hang():
    """The child frees the other threads' scalers, and would wait for ever for their workers."""
    program = f"""
import concurrent.futures, multiprocessing, mtmd
from mtmd.media.decoding import ReadOptions
from mtmd.media.video import open_clip
clip = open_clip(mtmd.Video({str(GOLDEN / "cat-rocket.mp4")!r}), ReadOptions())
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    thread.submit(list, clip.frames([0])).result()
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join(20)
    child.kill()
assert child.exitcode == 0
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

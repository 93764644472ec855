"""Each family's answers on both back ends, against transformers' own `generate`."""

import pytest
import torch

import mtmd
from mtmd.generation.backends.interface import Backend
from tests.support import GOLDEN, TALL, WIDE, build_prompt_tokens, needs, noise, relative_error
from tests.tools import converter, oracle, tiny_ggufs, tiny_models

BACK_ENDS = ["transformers", pytest.param("llama.cpp", marks=needs("llama_cpp"))]
QWEN = ["qwen25vl", "qwen3vl", "qwen35"]
CONVERTED = ["qwen2vl", "paddleocr", "glm4v", "glm_ocr", "gemma3", "gemma4", "gemma4_small"]
CONVERTED += ["mistral3", "pixtral", "lightonocr", "internvl", "llava", "llava_next", "minimax", "minicpm"]
CONVERTED += ["gemma4_unified", "lfm2", "hunyuan"]
LATER = [pytest.param(name, marks=pytest.mark.hub) for name in CONVERTED]
CLOSE = 2e-3  # between logits, of which llama.cpp's carry its float16 tables


@pytest.fixture(scope="module")
def converted_texts(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    files = {name: folder / f"{name}.gguf" for name in CONVERTED}
    converter.convert(
        [(tiny(name)[0], file) for name, file in files.items()], folder, "--tiny-vocab --outtype f32"
    )
    return files


@pytest.fixture
def open_chat(tiny, tmp_path, request):
    def load(name, back_end):
        folder, model = tiny(name)
        if back_end == "transformers":
            return mtmd.load_chat(folder, precision="float32"), model
        if name in CONVERTED:
            text = request.getfixturevalue("converted_texts")[name]
        else:
            text = tiny_ggufs.write(
                model, tmp_path / "text.gguf", (folder / "chat_template.jinja").read_text()
            )
        mtmd.load(folder).save_gguf(mmproj := tmp_path / "mmproj.gguf", type="f32")
        exact = {"flash_attention": False, "cache_type_k": "f32", "cache_type_v": "f32"}
        return mtmd.load_chat(text, mmproj=mmproj, precision="float32", **exact), model

    return load


def check_turn(chat, model, messages, media, **more):
    reply, tokens, logits = oracle.our_greedy(chat, 12, messages, media)
    expected, expected_logits = oracle.greedy(
        model, 12, **oracle.inputs(model, chat, messages, media), **more
    )
    assert tokens == expected
    assert relative_error(logits, expected_logits) < CLOSE
    return [*messages, {"role": "assistant", "content": reply.text}]


def llama_cpps_xd_rope(rotary, x, position_ids):
    """It shares the axes out among the pairs, and not the channels. A token's fourth axis is 0."""
    places = position_ids.expand(4, -1, -1).clone()
    places[3] *= torch.max_pool1d(
        (places[3] != places[0]).float(), 3, 1, 1
    ).long()  # a picture, with its marks
    parts = (places[..., None] * rotary.inv_freq).split(rotary.mrope_section, -1)
    angles = torch.cat([part[axis] for axis, part in enumerate(parts)] * 2, -1)
    return angles.cos(), angles.sin()


def check_two_turns(chat, model):
    opening = check_turn(chat, model, [{"role": "user", "content": "<__media__>Where is it?"}], [WIDE])
    check_turn(chat, model, [*opening, {"role": "user", "content": "And in <__media__>?"}], [WIDE, TALL])
    check_turn(chat, model, [*opening, {"role": "user", "content": "Again <__media__>"}], [WIDE, WIDE])


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", [*QWEN, "kimivl", "kimik25", *LATER])
def test_two_turns_with_two_pictures(open_chat, name, back_end, monkeypatch):
    if (name, back_end) == ("hunyuan", "llama.cpp"):
        rotary = "transformers.models.hunyuan_vl.modeling_hunyuan_vl.HunYuanVLRotaryEmbedding"
        monkeypatch.setattr(f"{rotary}.forward", llama_cpps_xd_rope)
    check_two_turns(*open_chat(name, back_end))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", QWEN)
def test_the_check_catches_one_dimensional_positions(open_chat, name, back_end):
    chat, model = open_chat(name, back_end)
    chat._reply_generator.backend.mrope_axes = False
    with pytest.raises(AssertionError):
        check_two_turns(chat, model)


def test_qwen4_under_transformers(open_chat):
    """llama.cpp has only Qwen4's experimental text model."""
    check_two_turns(*open_chat("qwen4", "transformers"))


@pytest.mark.hub
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_the_check_catches_causal_attention_over_a_picture(open_chat, name, back_end):
    chat, model = open_chat(name, back_end)
    chat._reply_generator.backend.has_bidirectional_images = False
    with pytest.raises(AssertionError):
        check_two_turns(chat, model)


@pytest.mark.hub
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["gemma4", "gemma4_small"])
def test_gemmas_replies_together_are_as_alone_when_steps_would_split_a_picture(
    open_chat, name, back_end, monkeypatch
):
    chat, _ = open_chat(name, back_end)
    alone = [chat.generate("Hi", picture, max_new_tokens=6, logprobs=0) for picture in (WIDE, TALL)]
    monkeypatch.setattr(Backend, "max_batch_tokens", 20)
    together = open_chat(name, back_end)[0].generate_many("Hi", [WIDE, TALL], max_new_tokens=6, logprobs=0)
    for ours, expected in zip(together, alone, strict=True):
        assert [each.logprob for each in ours.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=0.02
        )


@needs("av")
@pytest.mark.hub
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["qwen2vl", "glm4v", "glm_ocr", "gemma4", "internvl", "minimax", "minicpm"])
def test_a_later_familys_video(open_chat, name, back_end):
    media = [mtmd.Video(GOLDEN / "cat-rocket.mp4", fps=1)]
    check_turn(*open_chat(name, back_end), [{"role": "user", "content": "<__media__>What?"}], media)


def test_mrope_survives_a_rename_in_transformers(tiny, monkeypatch):
    """The attribute shows only while the rotary module runs."""
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding as Rotary

    folder, model = tiny("qwen3vl")
    build = Rotary.__init__

    def renamed(module, *arguments, **options):
        build(module, *arguments, **options)
        hidden = vars(module).pop("mrope_section")
        module.register_forward_pre_hook(lambda m, _: vars(m).update(mrope_section=hidden))

    monkeypatch.setattr(Rotary, "__init__", renamed)
    check_two_turns(mtmd.load_chat(folder, precision="float32"), model)


def test_a_tower_that_needs_mrope_warns_of_a_text_model_without(tiny, tmp_path):
    tiny_models.text_only("llama", tmp_path)
    with pytest.warns(UserWarning, match="qwen25vl was trained with M-RoPE"):
        mtmd.load_chat(tmp_path, mmproj=tiny("qwen25vl")[0]).generate("Hi", WIDE, max_new_tokens=1)


@needs("av")
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize(("fps", "seconds_a_pair"), [(None, 1.0), (1, 2.0), (8, 0.25)])
def test_a_video_and_a_turn_after_it(open_chat, name, back_end, fps, seconds_a_pair):
    chat, model = open_chat(name, back_end)
    media = [mtmd.Video(GOLDEN / "cat-rocket.mp4", fps=fps)]
    more = {"second_per_grid_ts": [seconds_a_pair]} if name == "qwen25vl" else {}
    opening = check_turn(chat, model, [{"role": "user", "content": "<__media__>What?"}], media, **more)
    check_turn(chat, model, [*opening, {"role": "user", "content": "Then?"}], media, **more)
    check_turn(chat, model, [{"role": "user", "content": "<__media__>Why?"}], media, **more)


@needs("llama_cpp")
@pytest.mark.parametrize("step", [7, 2048])
def test_a_short_clip_whose_frames_share_a_time(open_chat, monkeypatch, step):
    monkeypatch.setattr(Backend, "max_batch_tokens", step)
    chat, model = open_chat("qwen25vl", "llama.cpp")
    media = [mtmd.Video([noise(112, 84, seed) for seed in range(4)], fps=8)]
    messages = [{"role": "user", "content": "<__media__>What?"}]
    check_turn(chat, model, messages, media, second_per_grid_ts=[0.25])


@needs("llama_cpp")
def test_an_interruption_inside_a_picture_loses_none_of_it(open_chat, monkeypatch):
    monkeypatch.setattr(Backend, "max_batch_tokens", 20)
    chat, model = open_chat("qwen25vl", "llama.cpp")
    prefill, steps = chat._reply_generator.backend.prefill, iter([True, False])

    def interrupted(*arguments):
        logits = prefill(*arguments)
        if not next(steps, True):
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(chat._reply_generator.backend, "prefill", interrupted)
    with pytest.raises(KeyboardInterrupt):
        chat.generate("What?", WIDE)
    check_turn(chat, model, [{"role": "user", "content": "<__media__>What?"}], [WIDE])


@needs("llama_cpp")
def test_a_text_model_that_takes_no_inner_features_is_refused(tiny, tmp_path):
    text = tiny_ggufs.write(tiny("qwen25vl")[1], tmp_path / "text.gguf", None)
    with pytest.raises(
        mtmd.CheckpointError, match=f"{3 * tiny_models.WIDTH} wide.*takes {tiny_models.WIDTH}"
    ):
        mtmd.load_chat(text, mmproj=tiny("qwen3vl")[0])


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_recurrent_model_returns_to_its_mark_when_a_turn_is_rewritten(open_chat, back_end):
    chat, model = open_chat("qwen35", back_end)
    messages, kept, rewind = (
        [{"role": "user", "content": "<__media__>" + "Where? " * 9}],
        [],
        chat._reply_generator.backend.truncate_cache,
    )
    chat._reply_generator.backend.truncate_cache = lambda *arguments: (
        kept.append(rewind(*arguments)) or kept[-1]
    )
    for question in ("Why? " * 9, "How?", "When?"):
        read = len(build_prompt_tokens(chat, messages, [WIDE]))
        check_turn(chat, model, messages, [WIDE])
        messages += [{"role": "assistant", "content": "REWRITTEN"}, {"role": "user", "content": question}]
        kept.clear()
        check_turn(chat, model, messages, [WIDE])
        assert read - 32 <= kept[0] < read

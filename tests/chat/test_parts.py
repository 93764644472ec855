"""What a message says beside its text: a part's options, and a turn that is to be continued."""

import base64
import io

import pytest
import transformers

import mtmd
from tests.support import GOLDEN, TALL, WIDE, needs, noise
from tests.tools import oracle
from tests.tools.serving import image_part, question, serving

CLIP, CHAT = GOLDEN / "cat-rocket.mp4", "/v1/chat/completions"
PREFILL = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "The colour is "}]


@pytest.fixture(scope="module")
def chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0], precision="float32")


@pytest.fixture
def server(chat):
    with serving(chat) as client:
        yield client


def reply_to(chat, part, **options):
    return chat.generate(question(part, "Hi")["messages"], max_new_tokens=8, **options)


def served(server, request):
    body = server.post(CHAT, json=request).json()
    return body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]


def video_part(content, kind="mp4", **keys):
    frames = ",".join(base64.b64encode(frame).decode() for frame in content)
    return {"type": "video_url", "video_url": {"url": f"data:video/{kind};base64,{frames}"}, **keys}


@needs("av")
@needs("fastapi")
def test_a_parts_fps_is_honoured(chat, server):
    expected = chat.generate("Hi", mtmd.Video(CLIP, fps=4), max_new_tokens=8)
    assert expected != chat.generate("Hi", mtmd.Video(CLIP), max_new_tokens=8)
    assert reply_to(chat, {"type": "video", "video": CLIP, "fps": 4}) == expected
    assert reply_to(chat, {"type": "video_url", "video_url": {"url": CLIP, "fps": 4}}) == expected
    assert served(server, question(video_part([CLIP.read_bytes()], fps=4), "Hi")) == (
        expected.text,
        expected.prompt_tokens,
    )


@needs("fastapi")
@pytest.mark.parametrize("limits", [{"max_pixels": 20_000}, {"min_pixels": 150 * 32 * 32}])
def test_a_parts_pixel_limits_give_the_processors_size(chat, server, tiny, limits):
    size = {"shortest_edge": limits.get("min_pixels", 4096), "longest_edge": limits.get("max_pixels", 262144)}
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tiny("qwen3vl")[0], size=size)
    tokens = int(processor(mtmd.read_image(WIDE)).image_grid_thw[0].prod()) // 4
    expected = reply_to(chat, {"type": "image", "image": WIDE}).prompt_tokens - 70 + tokens
    assert reply_to(chat, {"type": "image", "image": WIDE, **limits}).prompt_tokens == expected
    assert served(server, question(image_part(WIDE.read_bytes()) | limits | {"keys": 1}, "Hi"))[1] == expected
    assert tokens != 70


@pytest.mark.parametrize("keys", [{"max_pixels": 20_000}, {"min_pixels": 150 * 32 * 32}, {"detail": "low"}])
def test_generate_many_sizes_an_item_by_its_part(tiny, keys):
    chat = mtmd.load_chat(tiny("qwen3vl")[0], precision="float32", overrides={"max_pixels": 2**20})
    picture = noise(640, 640) if "detail" in keys else WIDE
    messages = question({"type": "image", "image": TALL}, {"type": "image", **keys}, "Hi")["messages"]
    plain = question({"type": "image", "image": TALL}, {"type": "image"}, "Hi")["messages"]
    [reply] = chat.generate_many(messages, [picture], max_new_tokens=8)
    assert reply == chat.generate(messages, picture, max_new_tokens=8)
    assert reply.prompt_tokens != chat.generate(plain, picture, max_new_tokens=1).prompt_tokens


@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_low_detail_is_never_below_the_models_least_size(tiny, monkeypatch, name):
    monkeypatch.setattr("mtmd.chat.messages._LOW_DETAIL_TOKENS", 16)  # as 256 is to the real models' 576
    chat = mtmd.load_chat(tiny(name)[0], precision="float32")
    low = reply_to(chat, {"type": "image_url", "image_url": {"url": WIDE, "detail": "low"}})
    assert low == reply_to(chat, {"type": "image", "image": WIDE}, image_max_tokens=36)


@needs("fastapi")
@pytest.mark.parametrize(
    "keys", [{"nframes": 4}, {"max_pixels": 9999}, {"video_end": 1}, {"fps": -1}, {"fps": "8"}]
)
def test_an_option_that_is_not_offered_is_refused_by_name(chat, server, keys):
    with pytest.raises(mtmd.PromptError, match=min(keys)):
        reply_to(chat, {"type": "video", "video": CLIP, **keys})
    response = server.post(CHAT, json=question(video_part([CLIP.read_bytes()], **keys), "Hi"))
    assert (response.status_code, min(keys) in response.text) == (400, True)


@needs("fastapi")
def test_vllms_list_of_frames(chat, server):
    frames = []
    for seed in range(4):
        noise(64, 64, seed).save(file := io.BytesIO(), "JPEG")
        frames.append(file.getvalue())
    expected = chat.generate("Hi", mtmd.Video(frames), max_new_tokens=8)
    assert served(server, question(video_part(frames, "jpeg"), "Hi")) == (
        expected.text,
        expected.prompt_tokens,
    )


@needs("fastapi")
def test_the_server_reads_no_file_url(server):
    response = server.post(CHAT, json=question(image_part(WIDE.as_uri()), "Hi"))
    assert (response.status_code, "reads no paths" in response.text) == (400, True)


@needs("fastapi")
def test_the_last_turn_is_continued_as_in_transformers(chat, server, tiny):
    folder, model = tiny("qwen3vl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def theirs(**options):
        ids = tokenizer.apply_chat_template(PREFILL, return_tensors="pt", **options).input_ids
        return tokenizer.decode(oracle.greedy(model, 8, input_ids=ids)[0]), ids.shape[1]

    reply = chat.generate(PREFILL, continue_final_message=True, max_new_tokens=8)
    assert (reply.text, reply.prompt_tokens) == theirs(continue_final_message=True)
    request = {"messages": PREFILL, "max_tokens": 8}
    for options in (
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
    ):
        assert served(server, request | options) == theirs(**options)
    both = request | {"continue_final_message": True, "add_generation_prompt": True}
    assert server.post(CHAT, json=both).status_code == 400

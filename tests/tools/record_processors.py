"""Record what transformers' processors give where they need torchvision, which the project does without.

Run it in a throwaway environment with torchvision, av, num2words and this project:

    python -m tests.tools.record_processors [smolvlm2 | families]
"""

import json
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata, load_video

from tests.support import CAT, GOLDEN, ROCKET, SMOLVLM2, TALL, WIDE, noise
from tests.tools import tiny_models
from tests.tools.media import write_video

CLIPS = [(1, 25), (7, 10), (40, 10), (299, 30000 / 1001), (1650, 25), (1680, 25), (18000, 30)]  # frames, rate
QUESTION = "What is shown first, and what is shown last?"
SIZES = [(451, 300), (28, 28), (42, 70), (31, 639), (1000, 999), (4000, 40), (333, 2001)]
THIN = [(600, 20), (2000, 13)]  # lines of text


def metadata(frames, fps):
    return VideoMetadata(total_num_frames=frames, fps=fps, duration=frames / fps)


def smolvlm2():
    processor = AutoProcessor.from_pretrained(SMOLVLM2)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
    sample = processor.video_processor.sample_frames
    record = {"question": QUESTION, "choices": [[*clip, sample(metadata(*clip)).tolist()] for clip in CLIPS]}
    cat, rocket = (Image.open(path).convert("RGB").resize((240, 160)) for path in (CAT, ROCKET))
    for name, order in {"cat-rocket": (cat, rocket), "rocket-cat": (rocket, cat)}.items():
        path = write_video(GOLDEN / f"{name}.mp4", [order[0]] * 20 + [order[1]] * 20, settings={"crf": "23"})
        frames, facts = load_video(
            str(path), backend="pyav", sample_indices_fn=lambda metadata, **_: sample(metadata)
        )
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=text, videos=[frames], video_metadata=[facts], return_tensors="pt")
        inputs.pop("video_metadata", None)
        tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
        levels = (inputs.pixel_values[0, :, :, ::32, ::32] * 127.5 + 127.5).round().to(torch.uint8)
        np.save(GOLDEN / f"{name}-pixels.npy", levels.numpy())
        record[name] = {
            "frames": list(map(int, facts.frames_indices)),
            "prompt": inputs.input_ids[0].tolist(),
            "answer": processor.decode(tokens, skip_special_tokens=True).lstrip(),
        }
    return record


PROCESSORS = {  # the whole one, and those for pictures and for video
    "qwen2vl": ("Qwen2VL", "Qwen2VL", "Qwen2VL"),
    "qwen25vl": ("Qwen2_5_VL", "Qwen2VL", "Qwen2VL"),
    "qwen3vl": ("Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "kimik25": ("Kimi_K25", "Kimi_K25", "Kimi_K25"),
    "paddleocr": ("PaddleOCRVL", "PaddleOCRVL", None),
    "glm4v": ("Glm4v", "Glm4v", "Glm4v"),
    "glm_ocr": ("Glm46V", "Glm46V", "Glm46V"),
    "gemma3": ("Gemma3", "Gemma3", None),
    "gemma4": ("Gemma4", "Gemma4", "Gemma4"),
    "mistral3": ("Pixtral", "Pixtral", None),
    "pixtral": ("Pixtral", "Pixtral", None),
    "lightonocr": ("LightOnOcr", "Pixtral", None),
    "internvl": ("InternVL", "GotOcr2", "InternVL"),
    "llava": ("Llava", "CLIP", None),
    "llava_next": ("LlavaNext", "LlavaNext", None),
    "minimax": ("MiniMaxM3VL", "MiniMaxM3VL", "MiniMaxM3VL"),
    "minicpm": ("MiniCPMV4_6", "MiniCPMV4_6", "MiniCPMV4_6"),
    "gemma4_unified": ("Gemma4Unified", "Gemma4Unified", "Gemma4Unified"),
    "lfm2": ("Lfm2Vl", "Lfm2Vl", None),
    "hunyuan": ("HunYuanVL", "HunYuanVL", None),
}
NAMED_TOKENS = {  # which the published tokenizers name, and the tiny one spells in bytes
    "paddleocr": {"image_token": "<|IMAGE_PLACEHOLDER|>"},
    **{name: {"image_token": "<|image|>", "video_token": "<|video|>"} for name in ("glm4v", "glm_ocr")},
    "gemma3": {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    **{name: {"image_token": "[IMG]"} for name in ("mistral3", "pixtral")},
    "lightonocr": {
        "image_token": "<|image_pad|>",
        "image_break_token": "<|video_pad|>",
        "image_end_token": "<|vision_end|>",
    },
    "internvl": {"start_image_token": "<img>", "end_image_token": "</img>"}
    | {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
    **{name: {"image_token": "<image>"} for name in ("llava", "llava_next")},
    "minimax": {"image_token": "]<]image[>[", "video_token": "]<]video[>["},
    "minicpm": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {
        f"{tag}_{end}_token": f"<{slash}{tag}>"
        for tag in ("image", "slice", "image_id")
        for end, slash in (("start", ""), ("end", "/"))
    },
}
NAMED_TOKENS["gemma4_unified"] = NAMED_TOKENS["gemma4"]
NAMED_TOKENS["lfm2"] = {"image_token": "<image>", "image_thumbnail": "<|img_thumbnail|>"}
NAMED_TOKENS["lfm2"] |= {f"image_{end}_token": f"<|image_{end}|>" for end in ("start", "end")}
NAMED_TOKENS["hunyuan"] = {
    f"{name}_token": f"<\uff5chy_place\u2581holder\u2581no\u2581{number}\uff5c>"
    for number, name in enumerate(("image_start", "image_end", "image"), 100)
}
LLAVA = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
PICTURE_OPTIONS = {  # which the whole processor gives to the one for pictures, or has as a published default
    **{name: {"patch_size": 28} for name in ("mistral3", "lightonocr")},
    "internvl": {"crop_to_patches": True},
}


def tiny_processor(name, folder):
    tiny_models.SEEING[name](folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **NAMED_TOKENS.get(name, {}))
    whole, picture, video = PROCESSORS[name]
    parts = {"image_processor": getattr(transformers, f"{picture}ImageProcessor").from_pretrained(folder)}
    if video:
        parts["video_processor"] = getattr(transformers, f"{video}VideoProcessor").from_pretrained(folder)
    parts |= {
        **{name: {"image_seq_length": 16} for name in ("gemma3", "internvl")},
        **{
            name: {"patch_size": 14, "spatial_merge_size": size}
            for name, size in {"mistral3": 2, "pixtral": 1}.items()
        },
        **dict.fromkeys(("llava", "llava_next"), LLAVA),
        "gemma4": {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()},
        "gemma4_unified": {"feature_extractor": transformers.Gemma4UnifiedAudioFeatureExtractor()},
    }.get(name, {})
    return getattr(transformers, f"{whole}Processor")(
        **parts, tokenizer=tokenizer, chat_template=tokenizer.chat_template
    )


def grid_and_pixels(inputs, kind="image"):
    """Return the grid, and a sample of the pixels without Gemma 4's padding."""
    pixels = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
    if (places := inputs.get(f"{kind}_position_ids")) is not None:
        grid, pixels = [len(places), *(places[0].amax(0) + 1).flip(0).tolist()], pixels[places[..., 0] >= 0]
    elif (shapes := inputs.get("spatial_shapes")) is not None:
        grid = [int((shapes == shapes[0]).all(1).sum()), *shapes[0].tolist()]
        pixels = pixels[torch.arange(pixels.shape[1]) < shapes.prod(1)[:, None]]
    elif (sizes := inputs.get("target_sizes_videos", inputs.get("target_sizes"))) is not None:
        grid = [len(sizes) - (kind == "image" and len(sizes) > 1), *sizes[-1].tolist()]  # less an overview
    elif (grids := inputs.get(f"{kind}_grid_thw")) is not None:
        grid = [int(grids[:, 0].sum()), *grids[0, 1:].tolist()]
    else:
        grid = [pixels.shape[:-3].numel(), *(side // 14 for side in pixels.shape[-2:])]
    return grid, [round(value, 3) for value in pixels.flatten()[::1009].tolist()]


def families():
    """Sizes, prompts and a sample of the pixels, for the tiny models."""
    records = {}
    for name, (*_, video) in PROCESSORS.items():
        with tempfile.TemporaryDirectory() as folder:
            processor = tiny_processor(name, folder)
        seen = partial(processor.image_processor, return_tensors="pt", **PICTURE_OPTIONS.get(name, {}))
        sizes = SIZES + (THIN if name in ("paddleocr", "glm4v") else [])
        if name == "lfm2":  # its processor fails on a thin picture's overview
            sizes = [size for size in sizes if max(size) < 10 * min(size)]
        grids = [grid_and_pixels(seen(noise(*size)))[0] for size in sizes]
        parts = [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        pictures = [Image.open(WIDE), Image.open(TALL)]
        inputs = processor(text=text, images=pictures, return_tensors="pt", **PICTURE_OPTIONS.get(name, {}))
        records[name] = {
            "grids": list(zip(sizes, grids, strict=True)),
            "prompt": processor.tokenizer.decode(inputs.input_ids[0]),
            "rocket": grid_and_pixels(seen(Image.open(ROCKET)))[1],
        } | (clip_record(processor, name) if video and "kimi" not in name else {})
    return records


def clip_record(processor, name):
    def sample(metadata, **_):
        how = {"num_frames": min(32, metadata.total_num_frames)} if "gemma4" in name else {"fps": 2}
        if name == "internvl":  # it has no limit of its own
            how = {"num_frames": min(32, int(2 * metadata.duration))}
        if name == "minimax":  # its sampling leaves its own rate and limits unused
            how = {"num_frames": min(max(4, int(metadata.duration)), metadata.total_num_frames)}
        return np.asarray(processor.video_processor.sample_frames(metadata, **how))

    frames, facts = load_video(str(GOLDEN / "cat-rocket.mp4"), backend="pyav", sample_indices_fn=sample)
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(
        text=text,
        videos=[frames],
        video_metadata=[facts],
        do_sample_frames=False,
        do_resize=True,
        return_tensors="pt",
    )
    return {
        "choices": [[*clip, sorted(set(sample(metadata(*clip)).tolist()))] for clip in CLIPS[1:5]],
        "video grid": grid_and_pixels(inputs, "video")[0],
        "video prompt": processor.tokenizer.decode(inputs.input_ids[0]),
        "video pixels": grid_and_pixels(inputs, "video")[1],
        "seconds a pair": float(inputs.get("second_per_grid_ts", [0])[0]),
    }


if __name__ == "__main__":
    for recorder in [globals()[name] for name in sys.argv[1:]] or (smolvlm2, families):
        text = json.dumps(recorder(), separators=(",", ":"))
        (GOLDEN / f"{recorder.__name__}.json").write_text(text + "\n")

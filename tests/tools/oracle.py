"""Giving a transformers model the pixels and tokens that ours gets."""

from inspect import signature
from unittest.mock import patch

import torch
from einops import rearrange, repeat
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mtmd.preprocess.patches import frames_of
from mtmd.types import StitchedTiles
from tests.support import build_prompt_tokens

_SQUARES, _ANY_SIZE = ("gemma3", "internvl", "llava", "llava_next"), ("pixtral", "lightonocr")
_LAYOUTS = dict.fromkeys(_SQUARES + _ANY_SIZE, "frame c (row dy y) (col dx x)")
_LAYOUTS |= {"gemma4": "frame (row dy col dx) (y x c)", "minicpm": "1 c y (frame row dy col dx x)"}
_LAYOUTS |= dict.fromkeys(("gemma4_unified", "lfm2"), _LAYOUTS["gemma4"])
_LAYOUTS |= {"hunyuan": "(frame row dy col dx) (c y x)", "deepseek_ocr2": _LAYOUTS["gemma3"]}


def pixel_values(patches, config):
    """Lay out our patches as the family's own processor would."""
    if config.family == "minicpm" and len(patches.layout.segments) > 1:
        return torch.cat([pixel_values(part, config) for part in frames_of(patches, config)], dim=-1)
    if config.family == "lfm2" and len(patches.layout.segments) > 1:
        return torch.cat([pixel_values(part, config) for part in frames_of(patches, config)], dim=1)
    pixels, side, merge = patches.pixels, config.patch_size, config.merge_size
    if config.frames_per_patch == 2:
        frames = pixels.shape[1] // (3 * side**2)
        return repeat(pixels, "n (c rest) -> n (c again rest)", c=3, again=2 // frames)
    sizes = {"frame": patches.grid.frames, "row": patches.grid.rows // merge, "dy": merge, "dx": merge}
    theirs = "1 frame c (row dy y) (col dx x)" if config.tile_size else "(frame row dy col dx) c y x"
    theirs = _LAYOUTS.get(config.family, theirs)
    pixels = (pixels + 1) / 2 if config.family == "gemma4" else pixels
    pixels = rearrange(pixels, f"(frame row col dy dx) (c y x) -> {theirs}", **sizes, y=side, x=side)
    is_stitched = isinstance(patches.layout.main, StitchedTiles)
    return pixels.roll(1, 0) if is_stitched else pixels  # the overview comes first


def tower_inputs(items, config, kind="image"):
    """Return the processor's results for these patches."""
    if config.family in ("lfm2", "deepseek_ocr2"):
        return _frame_by_frame([frames_of(item, config) for item in items], config)
    pixels = [pixel_values(item, config) for item in items]
    name = "pixel_values_videos" if kind == "video" else "pixel_values"
    if config.family.startswith("gemma4"):
        places = [
            torch.cartesian_prod(*map(torch.arange, item.grid[1:])).flip(1)
            for item in items
            for _ in range(item.grid.frames)
        ]
        found = {name: pad_sequence([frame for frames in pixels for frame in frames], batch_first=True)}
        found[f"{kind}_position_ids"] = pad_sequence(places, batch_first=True, padding_value=-1)
        frames = {"num_frames_per_video": torch.tensor([item.grid.frames for item in items])}
        return found | (frames if kind == "video" else {})
    if config.family == "minicpm":
        sizes = torch.tensor([frame.grid[1:] for item in items for frame in frames_of(item, config)])
        return {
            name: torch.cat(pixels, dim=-1),
            "target_sizes_videos" if kind == "video" else "target_sizes": sizes,
        }
    if config.family in _ANY_SIZE:
        sizes = torch.tensor([picture.shape[2:] for picture in pixels])
        height, width = sizes.amax(0).tolist()
        padded = [
            pad(picture, (0, width - picture.shape[3], 0, height - picture.shape[2])) for picture in pixels
        ]
        return {name: torch.cat(padded), "image_sizes": sizes}
    if config.family == "llava_next":
        return {
            name: torch.cat(pixels),
            "image_sizes": torch.tensor([item.layout.source_size[::-1] for item in items]),
        }
    if config.family in _SQUARES:
        return {"pixel_values": torch.cat(pixels)}
    if config.tile_size:
        return {name: torch.cat(pixels, dim=1)}
    items = (
        [part for item in items for part in frames_of(item, config)] if config.family == "minimax" else items
    )
    return {name: torch.cat(pixels), f"{kind}_grid_thw": torch.tensor([item.grid for item in items])}


def _frame_by_frame(items, config):
    pixels = [[pixel_values(frame, config)[0] for frame in frames] for frames in items]
    if config.family == "lfm2":
        padded = pad_sequence([frame for frames in pixels for frame in frames], batch_first=True)
        shapes = torch.tensor([frame.grid[1:] for frames in items for frame in frames])
        is_real = torch.arange(padded.shape[1]) < shapes.prod(1)[:, None]
        return {"pixel_values": padded, "spatial_shapes": shapes, "pixel_attention_mask": is_real.int()}
    tiles = [tile for frames in pixels for tile in frames[:-1]]
    return {
        "pixel_values": torch.stack([frames[-1] for frames in pixels]),
        "pixel_values_local": torch.stack(tiles) if tiles else None,
        "num_local_patches": [len(frames) - 1 for frames in pixels],
    }


def model_inputs(model, config, items, tokens):
    """Return `generate`'s arguments, for items that are all pictures or all videos. A row's token is None."""
    kind = "video" if items[0].layout.is_video else "image"
    is_row = torch.tensor([[token is None for token in tokens]])
    row = getattr(
        model.config, f"{'image' if config.family.startswith(('glm', 'intern')) else kind}_token_id"
    )
    found = {"input_ids": torch.tensor([[row if token is None else token for token in tokens]])}
    takes = signature(model.forward).parameters
    for name in {"mm_token_type_ids", "token_type_ids"} & set(takes):
        found[name] = is_row * (2 if kind == "video" else 1)
    return found | tower_inputs(items, config, kind)


def tower_output(model, patches, config, **options):
    given = tower_inputs(frames_of(patches, config) if config.family == "glm4v" else [patches], config)
    given["pixel_values"] = given["pixel_values"].to(model.dtype)
    return model.base_model.get_image_features(**given, return_dict=True, **options)


def features(model, patches, config):
    output = tower_output(model, patches, config)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat(
        [part.flatten(0, -2) if torch.is_tensor(part) else torch.cat(part) for part in parts], dim=1
    )


embeddings = torch.inference_mode()(features)


def inputs(model, chat, messages, media):
    tokens = [
        entry if isinstance(entry, int) else None for entry in build_prompt_tokens(chat, messages, media)
    ]
    return model_inputs(model, chat.encoder.config, list(map(chat.encoder.preprocess, media)), tokens)


def greedy(model, count, **given):
    """Return the tokens that `generate` adds, and the logits behind each."""
    if model.config.model_type == "gemma4_unified":  # only then has it Gemma 4's masks, as llama.cpp has
        given |= {"cache_implementation": "static", "disable_compile": True}
    output = model.generate(
        **given, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return output.sequences[0, -count:].tolist(), torch.cat(output.logits)


def our_greedy(chat, count, prompt, media=(), **options):
    """Return a chat's reply, with the tokens and logits behind it."""
    seen, sampler = [], chat._reply_generator.engine.sampler
    with patch.object(
        sampler, "_processors", [lambda logits, _: seen.extend(logits.clone()), *sampler._processors]
    ):
        reply = chat.generate(prompt, media, max_new_tokens=count, **options)
    return reply, [int(logits.argmax()) for logits in seen], torch.stack(seen)

"""How each transformers model calls its tower: one function a call, and their table at the end.

Only Qwen's, GLM's and MiMo's towers hold their projectors. The other projectors stay the model's own.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from mtmd.config import Mode
from mtmd.errors import MediaError
from mtmd.integrations.adapter import Call, Item, WholeTower
from mtmd.layers.attention_metadata import AttentionMetadata
from mtmd.preprocess.batch import pack_frames
from mtmd.projectors.averaging import Averaging
from mtmd.projectors.deep_encoder import DeepEncoder
from mtmd.projectors.gated import GatedMerger
from mtmd.types import Grid, Marks

# transformers annotates their fields as FloatTensor, which no operator returns.
_Output: Callable[..., Any] = BaseModelOutputWithPooling
_DeepStackOutput: Callable[..., Any] = BaseModelOutputWithDeepstackFeatures


def _split(pixels: Tensor, grids: Tensor) -> Iterator[Item]:
    """Split patches that lie end to end by their grids, in which the number of frames may be left out."""
    grids = functional.pad(grids, (3 - grids.shape[1], 0), value=1)
    counts = grids.prod(dim=1).tolist()
    if sum(counts) != len(pixels):
        raise MediaError(f"there are {len(pixels)} patches, but the grids have {sum(counts)}")
    return zip(pixels.flatten(1).split(counts), (Grid(*grid) for grid in grids.tolist()), strict=True)


def _cut(planes: Tensor, side: int) -> Item:
    """Cut [frames, colour, height, width] into patches, and leave out what remains at the edges."""
    grid = Grid(len(planes), planes.shape[2] // side, planes.shape[3] // side)
    whole = planes[..., : grid.rows * side, : grid.cols * side]
    return rearrange(whole, "t c (row y) (col x) -> (t row col) (c y x)", y=side, x=side), grid


def _with_hidden_states(tower: WholeTower, last: Tensor) -> Any:
    """Return an output whose `hidden_states` has only the one that the model takes its features from."""
    states: list[Tensor | None] = [None] * (cast(Any, tower.config).num_hidden_layers + 1)
    states[len(tower.settings.tower.modes)] = last
    return _Output(last_hidden_state=states[-1], hidden_states=tuple(states))


def _qwen(tower: WholeTower, hidden_states: Tensor, grid_thw: Tensor, **_: object) -> Any:
    model, head, lasts, tokens = tower.engine.model, tower.settings.head, [], []
    for batch in tower.engine.iter_batches(tower.frames(_split(hidden_states, grid_thw), by_units=True)):
        last, kept = model.tower(batch, head.tapped_blocks)
        tokens.append(model.project(batch, last, kept, tower.engine.limits.projector_tokens).to(tower.like))
        if windows := batch.metadata_by_mode.get(Mode.SQUARE_WINDOW):  # Qwen2.5-VL leaves it in their order
            last = last[windows.permutation]
        if isinstance(model.projector, GatedMerger):  # GLM's comes after the projector's convolution
            last = model.projector.merged(last)
        lasts.append(last.to(tower.like))
    main, *deepstack = torch.cat(tokens).split(head.out_width, dim=1)
    fields = {"last_hidden_state": torch.cat(lasts), "pooler_output": main}
    if tower.has_deepstack:
        return _DeepStackOutput(**fields, deepstack_features=deepstack)
    return _Output(**fields)


def _mimo(tower: WholeTower, pixel_values: Tensor, grid_thw: Tensor) -> Any:
    """The call in the code that comes with MiMo's checkpoints."""
    return _qwen(tower, pixel_values, grid_thw).pooler_output


def _paddleocr(tower: WholeTower, pixel_values: Tensor, grid_thw: Tensor, **_: object) -> Any:
    return _Output(last_hidden_state=tower.states_by_rows(_split(pixel_values.flatten(0, 1), grid_thw)))


def _siglip(
    tower: WholeTower, pixel_values: Tensor, patch_attention_mask: Tensor | None = None, **_: object
) -> Any:
    tile = cast(int, tower.settings.tower.stem.table_side) * tower.patch_size
    is_padded = patch_attention_mask is not None and not patch_attention_mask.all()
    if is_padded or pixel_values.shape[2:] != (tile, tile):
        raise MediaError(
            f"an accelerated tower takes whole tiles of {tile} x {tile} pixels; "
            "leave the processor's sizes as the model has them"
        )
    last = tower.states_by_rows([_cut(pixel_values, tower.patch_size)])
    return _Output(last_hidden_state=last.unflatten(0, (len(pixel_values), -1)))


def _clip(tower: WholeTower, pixel_values: Tensor, **_: object) -> Any:
    return _with_hidden_states(tower, _siglip(tower, pixel_values).last_hidden_state)


def _pixtral(tower: WholeTower, pixel_values: Tensor, image_sizes: Any = None, **_: object) -> Any:
    sizes = [pixel_values.shape[2:]] * len(pixel_values) if image_sizes is None else image_sizes
    pictures = (
        padded[None, :, : int(h), : int(w)] for padded, (h, w) in zip(pixel_values, sizes, strict=True)
    )
    return _with_hidden_states(tower, tower.states_by_rows(_cut(p, tower.patch_size) for p in pictures)[None])


def _minimax(tower: WholeTower, pixel_values: Tensor, grid_thw: Tensor, **_: object) -> Any:
    if (steps := int(grid_thw[:, 0].max())) > (most := tower.settings.frames_together):
        raise MediaError(f"a grid has {steps} steps, where this model's processor makes at most {most}")
    last = tower.states(tower.frames(_split(pixel_values, grid_thw), by_units=True))
    return _Output(last_hidden_state=last[None].to(tower.like))


def _minicpm(
    tower: WholeTower, pixel_values: Tensor, target_sizes: Tensor, use_vit_merger: bool = True, **_: object
) -> Any:
    if use_vit_merger == (tower.settings.tower.merge_after is None):
        raise MediaError("an accelerated tower has one downsample_mode: set the config's before accelerate")
    pixels = rearrange(pixel_values, "1 c y (n x) -> n (c y x)", x=tower.patch_size)
    return _Output(last_hidden_state=tower.states_by_rows(_split(pixels, target_sizes))[None])


def _unpad_items(pixel_values: Tensor, position_ids: Tensor) -> Iterator[Item]:
    """Yield Gemma 4's pictures without their padding, whose positions are negative."""
    for padded, positions in zip(pixel_values, position_ids, strict=True):
        cols, rows = (positions.amax(0) + 1).tolist()
        yield rearrange(padded[positions[:, 0] >= 0], "n (pixel c) -> n (c pixel)", c=3), Grid(1, rows, cols)


def _gemma4(tower: WholeTower, pixel_values: Tensor, pixel_position_ids: Tensor, **_: object) -> Any:
    """Its tower ends with the projector's pool."""
    items = ((2 * pixels - 1, grid) for pixels, grid in _unpad_items(pixel_values, pixel_position_ids))
    pooled = cast(Averaging, tower.engine.model.projector).pooled(tower.states(tower.frames(items)))
    return _Output(last_hidden_state=pooled.to(tower.like))


def _gemma4_unified(tower: WholeTower, pixel_values: Tensor, image_position_ids: Tensor, **_: object) -> Any:
    """It returns padded tokens."""
    is_real = image_position_ids[..., 0] >= 0
    last = tower.states(tower.frames(_unpad_items(pixel_values, image_position_ids)))
    states = last, tower.engine.model.projector(last)
    last, tokens = (_padded(state.to(tower.like), is_real) for state in states)
    return _Output(last_hidden_state=last, pooler_output=tokens)


def _naflex(tower: WholeTower, pixel_values: Tensor, spatial_shapes: Tensor, **_: object) -> Any:
    is_real = (
        torch.arange(pixel_values.shape[1], device=spatial_shapes.device) < spatial_shapes.prod(1)[:, None]
    )
    pixels = rearrange(pixel_values[is_real], "n (pixel c) -> n (c pixel)", c=3)
    return _Output(last_hidden_state=_padded(tower.states_by_rows(_split(pixels, spatial_shapes)), is_real))


def _padded(rows: Tensor, is_real: Tensor) -> Tensor:
    return rows.new_zeros(*is_real.shape, rows.shape[1]).index_put_((is_real.to(rows.device),), rows)


def _hunyuan(tower: WholeTower, pixel_values: Tensor, grid_thw: Tensor, **_: object) -> Any:
    lasts, tokens, projector = [], [], tower.engine.model.projector
    for frame in tower.frames(_split(pixel_values, grid_thw)):
        last, marked = tower.states([frame]), replace(frame.layout.main, marks=Marks(True, True, True))
        tokens.append(tower.settings.head.join(projector, projector(last), frame.layout.of(marked)))
        lasts.append(tower.by_rows(last, frame.grid)[0])
    last, pooled = (torch.cat(parts)[None].to(tower.like) for parts in (lasts, tokens))
    return _Output(last_hidden_state=last, pooler_output=pooled)


def _deepseek(tower: WholeTower, pixel_values: Tensor, **_: object) -> Any:
    frames = list(tower.frames([_cut(pixel_values, tower.patch_size)]))
    projector = cast(DeepEncoder, tower.engine.model.projector)
    states = [projector.states(tower.states([frame]), [frame.grid]) for frame in frames]
    return _Output(last_hidden_state=torch.stack(states).to(tower.like))


def _kimivl(tower: WholeTower, pixel_values: Tensor, grid_hws: Tensor) -> list[Tensor]:
    """The call in the code that comes with Kimi-VL's checkpoints."""
    frames = list(tower.frames(_split(pixel_values, grid_hws)))
    units = tower.states(frames).to(tower.like).unflatten(0, (-1, tower.settings.unit_patches))
    return list(units.split([frame.layout.tokens for frame in frames]))


def _kimik25(tower: WholeTower, pixel_values: Tensor, grid_thw: Tensor, **_: object) -> Any:
    """A clip's frames see each other, and are then averaged."""
    vit, lasts, means = tower.engine.model.tower, [], []
    for pixels, grid in _split(pixel_values, grid_thw):
        batch = pack_frames(list(tower.frames([(pixels, grid)])), tower.settings, tower.engine.kernels.device)
        x = vit.stem(batch)
        if grid.frames > 1:  # row 0 is a picture's, and is zero
            times = cast(Tensor, tower.time_position_embeddings)[1 : 1 + grid.frames, None]
            x.unflatten(0, (grid.frames, -1)).add_(times.to(x))
        together = dict.fromkeys(
            range(len(tower.settings.tower.modes)), AttentionMetadata.full([len(x)], x.device)
        )
        last = vit.norm(vit.blocks(x, together, batch.compute_rotary()))
        lasts.append(tower.by_rows(last, grid).flatten(0, 1))
        means.append(last.unflatten(0, (grid.frames, -1, tower.settings.unit_patches)).mean(0))
    last, mean = (torch.cat(parts).to(tower.like) for parts in (lasts, means))
    return _Output(last_hidden_state=last, pooler_output=mean)


_KIMI_KEEPS = "merge_kernel_size", "patch_embed.pos_emb.time_position_embeddings"
CALLS = {
    "mimovl": Call("visual", _mimo),
    "smolvlm": Call("vision_model", _siglip),
    "smolvlm2": Call("vision_model", _siglip),
    "qwen2vl": Call("visual", _qwen),
    "qwen25vl": Call("visual", _qwen),
    "qwen3vl": Call("visual", _qwen),
    "kimivl": Call("vision_tower", _kimivl),
    "kimik25": Call("vision_tower", _kimik25, is_converted=True, keeps=_KIMI_KEEPS),
    "paddleocr": Call("visual", _paddleocr),
    "glm4v": Call("visual", _qwen),
    "glm46v": Call("visual", _qwen),
    "gemma3": Call("vision_tower", _siglip),
    "gemma4": Call("vision_tower", _gemma4),
    "gemma4_unified": Call("embed_vision", _gemma4_unified, is_converted=True),
    "lfm2": Call("vision_tower", _naflex),
    "hunyuan": Call("vision_tower", _hunyuan, is_converted=True),
    "deepseek_ocr2": Call("vision_tower", _deepseek, is_converted=True),
    "pixtral": Call("vision_tower", _pixtral),
    "lightonocr": Call("vision_encoder", _pixtral),
    "internvl": Call("vision_tower", _clip),
    "llava": Call("vision_tower", _clip),
    "llava_next": Call("vision_tower", _clip),
    "minimax": Call("vision_tower", _minimax, is_converted=True),
    "minicpm": Call("vision_tower", _minicpm),
}

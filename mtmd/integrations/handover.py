"""Pictures' embeddings in the forms that other engines take."""

import base64
import io
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from mtmd.embedding import Embedding
from mtmd.errors import CheckpointError, PromptError
from mtmd.models.families import VLM_FAMILIES

Embeddings = Embedding | Sequence[Embedding]
_TAKE_ONE_TENSOR = "smolvlm", "smolvlm2", "gemma3", "internvl"  # of [tiles, tokens, width]


def expand_prompt(text: str, embeddings: Embeddings) -> str:
    """Give each picture in a chat template's output its markers, and one pad token for each of its rows."""
    pictures = _pictures(embeddings)
    family = VLM_FAMILIES[pictures[0].layout.family]
    expanded, *texts = text.split(family.placeholder)
    if len(texts) != len(pictures):
        raise PromptError(
            f"the text has {len(texts)} times {family.placeholder} for {len(pictures)} pictures"
        )
    for number, (picture, following) in enumerate(zip(pictures, texts, strict=True)):
        parts = family.iter_prompt_parts(picture.layout, number)
        expanded += (
            "".join(part if isinstance(part, str) else family.pad * len(part) for part in parts) + following
        )
    return expanded


def to_transformers(embeddings: Embeddings, *, model: Any, input_ids: Tensor) -> dict[str, Any]:
    """Return the arguments for `model.generate` that take the place of `pixel_values`.

    Args:
        model: A vision-language model of transformers.
        input_ids: The tokens of the text from `expand_prompt`: [batch, length].
    """
    from transformers.modeling_outputs import BaseModelOutputWithPooling
    from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

    pictures, takes = _pictures(embeddings), signature(model.forward).parameters
    if "pixel_values" not in takes:
        raise CheckpointError(f"{type(model).__name__} takes no pictures; load it with its vision config")
    if "mm_encoder_outputs" not in takes:
        raise CheckpointError(f"{type(model).__name__} takes no ready embeddings")
    is_pad, rows = input_ids == model.config.image_token_id, sum(map(len, pictures))
    if (pads := int(is_pad.sum())) != rows:
        raise PromptError(f"input_ids has {pads} pad tokens for {rows} rows; see mtmd.expand_prompt")

    parts = 1 + len(getattr(model.config.vision_config, "deepstack_visual_indexes", None) or ())
    if (width := parts * model.config.get_text_config().hidden_size) != pictures[0].values.shape[1]:
        raise CheckpointError(
            f"the embedding is {pictures[0].values.shape[1]} wide, but the model takes {width}"
        )
    chunks = (picture.values.to(model.device, model.dtype).chunk(parts, dim=1) for picture in pictures)
    last, *deepstack = zip(*chunks, strict=True)

    arguments: dict[str, Any] = {}
    features: Any = last
    if "image_grid_thw" in takes:
        arguments["image_grid_thw"] = _grids(pictures).to(model.device)
    elif pictures[0].layout.family in _TAKE_ONE_TENSOR:
        features = torch.cat(last).unflatten(0, (-1, pictures[0].layout.main.frame_tokens))
    if "mm_token_type_ids" in takes:  # without them, Qwen counts positions in one dimension and says nothing
        arguments["mm_token_type_ids"] = is_pad.long()
    elif "token_type_ids" in takes:  # without them, Gemma 3 reads a picture one way
        arguments["token_type_ids"] = is_pad.long()
    kind: Any = BaseModelOutputWithDeepstackFeatures if deepstack else BaseModelOutputWithPooling
    output = kind(pooler_output=features, **({"deepstack_features": deepstack} if deepstack else {}))
    return arguments | {"mm_encoder_outputs": {"image": output}}


def to_vllm(embeddings: Embeddings) -> dict[str, Any]:
    """Return `multi_modal_data` for vLLM's `LLM.generate`."""
    pictures = _with_grids(embeddings, "vLLM")
    return {"image": {"image_embeds": _rows(pictures), "image_grid_thw": _grids(pictures)}}


def to_vllm_part(embedding: Embedding) -> dict[str, Any]:
    """Return a message's content part for vLLM's server, which takes one picture a part."""
    picture, *others = _with_grids(embedding, "vLLM")
    if others:
        raise PromptError("a content part holds one picture; make one part for each")
    tensors = {"image_embeds": _rows([picture]), "image_grid_thw": torch.tensor(picture.grid)}
    return {"type": "image_embeds", "image_embeds": {name: _base64(value) for name, value in tensors.items()}}


def to_sglang(embeddings: Embeddings) -> list[dict[str, Any]]:
    """Return `image_data` for SGLang's `Engine.generate`, to go with the tokens of `expand_prompt`'s text."""
    pictures = _with_grids(embeddings, "SGLang")
    return [
        {"format": "precomputed_embedding", "feature": _rows(pictures), "image_grid_thw": _grids(pictures)}
    ]


def _pictures(embeddings: Embeddings) -> list[Embedding]:
    pictures = list(embeddings) if isinstance(embeddings, Sequence) else [embeddings]
    if not pictures or not all(isinstance(picture, Embedding) for picture in pictures):
        raise PromptError("pass an Embedding, or a list of at least one")
    if any(picture.layout.is_video or picture.layout.sound or picture.pool for picture in pictures):
        raise PromptError("only pictures can be handed over, and no videos, sound or pooled embeddings")
    kinds = {(picture.layout.family, picture.values.shape[1]) for picture in pictures}
    if len(kinds) > 1 or pictures[0].layout.family not in VLM_FAMILIES:
        raise PromptError("the embeddings must all come from one model, of a known family")
    return pictures


def _with_grids(embeddings: Embeddings, engine: str) -> list[Embedding]:
    pictures = _pictures(embeddings)
    if not VLM_FAMILIES[family := pictures[0].layout.family].has_grid:
        raise PromptError(
            f"this form places an embedding by its grid, and {engine} has none for {family}'s tiles or rows"
        )
    return pictures


def _rows(pictures: list[Embedding]) -> Tensor:
    return torch.cat([picture.values for picture in pictures])


def _grids(pictures: list[Embedding]) -> Tensor:
    return torch.tensor([picture.grid for picture in pictures])


def _base64(tensor: Tensor) -> str:
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()

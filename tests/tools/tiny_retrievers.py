"""Tiny models for search with seeded random weights, each with transformers' own way to its vectors."""

from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers.processors import TemplateProcessing
from torch.nn import functional

from tests.tools import tiny_models
from tests.tools.tiny_models import TOKENS

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
END, LENGTH = "<|im_end|>", 24
TEXT = SIZES | {"vocab_size": len(TOKENS), "max_position_embeddings": LENGTH, "bos_token_id": None}
TEXT |= {"eos_token_id": TOKENS.index(END), "pad_token_id": TOKENS.index("<|endoftext|>")}


class Oracle(NamedTuple):
    model: Any
    processor: Any
    tokenizer: Any = None

    @torch.inference_mode()
    def of_pictures(self, pictures):
        inputs = self.processor(images=pictures, return_tensors="pt")
        run = getattr(self.model, "get_image_features", self.model)
        output = run(**inputs)  # ViT's pooler is a layer that no published file has trained
        is_vit = self.model.config.model_type == "vit"
        return functional.normalize(output.last_hidden_state[:, 0] if is_vit else output.pooler_output, dim=1)

    @torch.inference_mode()
    def of_texts(self, texts):
        """As each model's card has it."""
        if self.model.config.model_type == "clip":
            inputs = self.tokenizer(texts, padding=True, return_tensors="pt")
        else:
            length = self.model.config.text_config.max_position_embeddings
            padded = self.tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
            inputs = {"input_ids": padded.input_ids}
        return functional.normalize(self.model.get_text_features(**inputs).pooler_output, dim=1)


def closing_tokenizer(chat_template=None, end=END):
    tokenizer = tiny_models.tokenizer(chat_template)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"$A {end}", special_tokens=[(end, TOKENS.index(end))]
    )
    return tokenizer


def _saved(folder, config, processor):
    torch.manual_seed(0)
    model = tiny_models.disturbed(transformers.AutoModel.from_config(config, dtype=torch.float32))
    oracle = Oracle(model, processor, closing_tokenizer() if hasattr(config, "text_config") else None)
    for part in filter(None, oracle):
        part.save_pretrained(folder)
    return oracle


def siglip(folder):
    vision = SIZES | {"image_size": 60, "patch_size": 14}  # as in so400m, the last pixels go unseen
    config = transformers.SiglipConfig(text_config=TEXT, vision_config=vision)
    return _saved(folder, config, transformers.SiglipImageProcessorPil(size={"height": 60, "width": 60}))


def siglip2(folder):
    config = transformers.Siglip2Config(text_config=TEXT, vision_config=SIZES | {"num_patches": 36})
    return _saved(folder, config, transformers.Siglip2ImageProcessorPil(max_num_patches=50))


def _cropping(kind, edge):
    return kind(size={"shortest_edge": edge}, crop_size={"height": 56, "width": 56})


def clip(folder):
    vision = SIZES | {"image_size": 56, "patch_size": 14}
    config = transformers.CLIPConfig(text_config=TEXT, vision_config=vision, projection_dim=48)
    return _saved(folder, config, _cropping(transformers.CLIPImageProcessorPil, 56))


def _dinov2(kind, folder, **changes):
    sizes = {name: size for name, size in SIZES.items() if name != "intermediate_size"}
    config = transformers.AutoConfig.for_model(kind, **sizes, image_size=98, patch_size=14, **changes)
    return _saved(folder, config, _cropping(transformers.BitImageProcessorPil, 64))


def vit(folder):
    config = transformers.ViTConfig(**SIZES, image_size=56, patch_size=14)
    return _saved(folder, config, transformers.ViTImageProcessorPil(size={"height": 56, "width": 56}))


def _dinov3(folder, **changes):
    """Its own processor needs torchvision, and stretches a picture as ViT's does."""
    config = transformers.DINOv3ViTConfig(**SIZES, image_size=64, **changes)
    return _saved(folder, config, transformers.ViTImageProcessorPil(size={"height": 64, "width": 64}))


RETRIEVERS = {
    "siglip": siglip,
    "siglip2": siglip2,
    "clip": clip,
    "dinov2": partial(_dinov2, "dinov2"),
    "dinov2_with_registers": partial(_dinov2, "dinov2_with_registers", use_swiglu_ffn=True),
    "vit": vit,
    "dinov3": _dinov3,
    "dinov3_gated": partial(_dinov3, num_register_tokens=4, use_gated_mlp=True, hidden_act="silu"),
}


def qwen3vl_embedding(folder):
    """Its tokenizer closes every text with the token where it pools, as the published one does."""
    model = tiny_models.qwen3vl(folder)
    tokenizer = closing_tokenizer(tiny_models.template(tiny_models.QWEN_PICTURE), "<|endoftext|>")
    tokenizer.save_pretrained(folder)
    (folder / "modules.json").write_text("[]")
    return model, tokenizer

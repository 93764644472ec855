"""Tiny document readers whose published layouts transformers does not write, or whose sizes are fixed."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tools import tiny_models
from tests.tools.tiny_models import CLIP_PIXELS, EXPERTS, HALF, TEXT, TOKENS, WIDTH, editing

_SAM = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "output_channels": 32}
_SAM |= {"downsample_channels": [48, 56], "global_attn_indexes": [2]}
_READER = {"hidden_size": 56, "intermediate_size": 96, "num_hidden_layers": 4}
_MOE = TEXT | EXPERTS | {"n_shared_experts": 1, "num_key_value_heads": 2, "n_group": 1, "topk_group": 1}


def deepseek_ocr2(folder):
    """In transformers' layout."""
    encoder = _READER | {"num_attention_heads": 7, "num_key_value_heads": 1, "vocab_size": 1}
    encoder |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = transformers.AutoConfig.for_model(
        "deepseek_ocr2",
        text_config=_MOE | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
        vision_config={"sam_config": _SAM, "encoder_config": encoder},
        image_token_id=TOKENS.index("<|image_pad|>"),
    )
    model = tiny_models.save(transformers.AutoModelForImageTextToText, config, folder, "<image>")
    transformers.DeepseekOcr2ImageProcessorPil().save_pretrained(folder)
    return model


def in_makers_layout(source, folder, architecture, reader, **vision):
    """Copy a tiny DeepSeek-OCR 2 with the JSON files that both versions are published with."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    sam = {"width": 32, "layers": 3, "heads": 2, "global_attn_indexes": [2]}
    text = _MOE | {"architectures": ["DeepseekV2ForCausalLM"], "use_mla": False, "first_k_dense_replace": 1}
    text |= {"kv_lora_rank": None, "q_lora_rank": None, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0}
    config = {"architectures": [architecture], "model_type": "deepseek_vl_v2", "language_config": text}
    config |= {"vision_config": {"image_size": 1024, "width": reader | {"sam_vit_b": sam}} | vision}
    (folder / "config.json").write_text(json.dumps(text | config | {"projector_config": {"n_embed": WIDTH}}))
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps(HALF))
    return folder


def deepseek_ocr(folder):
    """Return transformers' second version, whose SAM and text model it shares, and its CLIP."""
    second = deepseek_ocr2(source := folder / "second")
    reader = {"width": 56, "layers": 4, "heads": 2, "image_size": 224, "patch_size": 14}
    in_makers_layout(source, folder, "DeepseekOCRForCausalLM", {"clip-l-14-224": reader})
    shutil.rmtree(source)
    sizes = _READER | {"num_attention_heads": 2, "image_size": 224, "patch_size": 14}
    clip = tiny_models.disturbed(transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes)))
    tensors = {k: v for k, v in load_file(folder / "model.safetensors").items() if "qwen2" not in k}
    state = {name.removeprefix("vision_model."): value for name, value in clip.state_dict().items()}
    for name, value in state.items():
        if ".q_proj" in name:
            value = torch.cat([state[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        if not any(part in name for part in ("k_proj", "v_proj", "post_layernorm")):
            name = name.replace("encoder.", "transformer.").replace("q_proj", "qkv_proj")
            tensors[f"model.vision_model.{name}"] = value
    tensors["model.image_newline"] = torch.randn(WIDTH)
    tensors["model.projector.layers.weight"] = torch.randn(WIDTH, 112) / 10
    save_file(tensors, folder / "model.safetensors")
    return second, clip


def dots(folder):
    """Return its text model, a Qwen2. transformers does not have its tower."""
    model, width, ffn = tiny_models.text_only("qwen2", folder), 128, 96
    block = {"norm1": [width], "attn.qkv": [3 * width, width], "attn.proj": [width, width], "norm2": [width]}
    block |= {"mlp.fc1": [ffn, width], "mlp.fc2": [width, ffn], "mlp.fc3": [ffn, width]}
    biased = {"patch_embed.patchifier.proj": [width, 3, 14, 14], "merger.ln_q": [width]}
    biased |= {"merger.mlp.0": [4 * width] * 2, "merger.mlp.2": [WIDTH, 4 * width]}
    shapes = {f"blocks.{n}.{name}": shape for n in range(3) for name, shape in block.items()}
    shapes |= biased | {"patch_embed.patchifier.norm": [width], "post_trunk_norm": [width]}
    tensors = {f"vision_tower.{name}.bias": torch.randn(shape[0]) / 10 for name, shape in biased.items()}
    for name, shape in shapes.items():
        noise = torch.randn(shape)
        tensors[f"vision_tower.{name}.weight"] = (
            noise / noise[0].numel() ** 0.5 if shape[1:] else 1 + noise / 10
        )
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    vision = {"embed_dim": width, "hidden_size": WIDTH, "intermediate_size": ffn, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 1}
    vision |= {"rms_norm_eps": 1e-5, "use_bias": False, "post_norm": True}
    with editing(folder) as config:
        config |= {"model_type": "dots_ocr", "architectures": ["DotsOCRForCausalLM"], "vision_config": vision}
    pixels = CLIP_PIXELS | {"min_pixels": 3136, "max_pixels": 200704, "patch_size": 14, "merge_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"temporal_patch_size": 1}))
    (folder / "chat_template.jinja").write_text(tiny_models.template("<|img|><|imgpad|><|endofimg|>"))
    return model


READERS = {make.__name__: make for make in (dots, deepseek_ocr, deepseek_ocr2)}

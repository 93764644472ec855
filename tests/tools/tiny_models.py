"""Tiny transformers models with seeded random weights, saved under their published names.

Their tokens are bytes and special tokens, and they answer in lowercase letters.
"""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tools.make_mimo_text import byte_tokens

PLAIN = [*byte_tokens(), "ĠĠ"]
SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"),
        *("media_start", "media_begin", "media_content", "media_pad", "media_end"),
    )
]
TOKENS = PLAIN + SPECIAL
WIDTH = 64
TEXT = {
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": TOKENS.index("<|im_end|>"),
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = TEXT | EXPERTS | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"num_key_value_heads": 2, "q_lora_rank": None, "kv_lora_rank": 32}
DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
HYBRID = TEXT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
HYBRID |= {f"linear_{kind}_head_dim": 32 for kind in ("key", "value")}
HYBRID |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
HYBRID |= {"rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}

SIGLIP = {"num_hidden_layers": 3, "hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 96}
GEMMA = TEXT | {"head_dim": 32, "sliding_window": 96}
QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
GLM_PICTURE = "<|begin_of_image|><|image|><|end_of_image|>"
KIMI_PICTURE = "image<|media_content|><|media_pad|><|media_end|>"
HUNYUAN_PICTURE = "".join(f"<\uff5chy_place\u2581holder\u2581no\u2581{n}\uff5c>" for n in (100, 102, 101))
VIDEOS = {GLM_PICTURE: "<|begin_of_video|><|video|><|end_of_video|>", "<|image|>": "<|video|>"}
VIDEOS |= {"<IMG_CONTEXT>\n": "<video>\n", "]<]image[>[": "]<]video[>[", "<|image_pad|>\n": "<|video_pad|>\n"}
CLIP_PIXELS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], "resample": 3}
KIMIVL_NAMES = {
    "language_model.model.blocks": "language_model.model.layers",
    "vision_tower.encoder.patch_embed": "vision_tower.patch_embed",
    "model.mm_projector": "multi_modal_projector",
    "mm_projector.proj.0": "multi_modal_projector.linear_1",
    "mm_projector.proj.2": "multi_modal_projector.linear_2",
}
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN25_PIXELS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], "patch_size": 14}
QWEN25_PIXELS |= {"size": {"shortest_edge": 3136, "longest_edge": 200704}}
QWEN3_PIXELS = HALF | {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 262144}}
QWEN3_VIDEO = HALF | {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 196608}}


def template(picture):
    video = "<|vision_start|><|video_pad|><|vision_end|>"
    video = VIDEOS.get(picture, video)
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{picture}"
        f"{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer(chat_template):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(PLAIN)}, [("Ġ", "Ġ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.TokenizersBackend(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=chat_template
    )


def disturbed(model, seed=0):
    """transformers starts with weights so small, and biases so zero, that mistakes would hide."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):  # bounds that are reached, and differ
            tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("_max") else -1))
        elif "std_" in name:
            tensor.copy_(1 + 0.3 * noise)
        elif not tensor.is_floating_point():
            continue
        elif tensor.ndim <= 1:
            tensor += 0.1 * noise
        elif "embed_tokens" in name or "pos" in name:
            tensor.copy_(0.5 * noise)
        else:
            inputs = tensor.shape[-1] if "experts" in name else tensor[0].numel()
            tensor.copy_(noise * (1.5 if "attn" in name else 1.0) / inputs**0.5)
    return model.eval()


def randomised(model, seed=0):
    letters = torch.tensor([len(token) == 1 and "a" <= token <= "z" for token in TOKENS])
    disturbed(model, seed).lm_head.weight.data *= 4 * letters[:, None]
    return model


def save(auto, config, folder, picture, **files):
    torch.manual_seed(0)
    model = randomised(auto.from_config(config, dtype=torch.float32))
    for name, tensor in model.state_dict().items():
        if name.endswith("mm_input_projection_weight"):  # llama.cpp's converter always writes it in float16
            tensor.copy_(tensor.half())
        if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor *= (
                2 / len(tensor) ** 0.5
            )  # its logits have no scale of their own; this is the others' size
    model.save_pretrained(folder)
    tokenizer(picture and template(picture)).save_pretrained(folder)
    for name, content in files.items():
        Path(folder, f"{name}_config.json").write_text(json.dumps(content))
    return model


def _save_seeing(kind, text, vision, folder, picture, files, **more):
    names = {"image_token_id": "media_pad" if "kimi" in kind else "image_pad", "video_token_id": "video_pad"}
    names |= {"vision_start_token_id": "vision_start", "vision_end_token_id": "vision_end"}
    more |= {key: TOKENS.index(f"<|{name}|>") for key, name in names.items()}
    if kind.startswith("glm"):
        more |= {f"video_{end}_token_id": TOKENS.index(f"<|vision_{end}|>") for end in ("start", "end")}
    if kind in ("gemma3", "mistral3", "llava", "llava_next", "minimax_m3_vl"):
        more["image_token_index"] = more.pop("image_token_id")
    if kind == "minimax_m3_vl":
        more["video_token_index"] = more.pop("video_token_id")
    config = transformers.AutoConfig.for_model(
        kind, text_config=dict(text), vision_config=vision, tie_word_embeddings=False, **more
    )
    return save(transformers.AutoModelForImageTextToText, config, folder, picture, **files)


def rename(folder, names):
    tensors = load_file(path := Path(folder, "model.safetensors"))
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, path)


@contextmanager
def editing(folder, file="config.json"):
    yield (content := json.loads((path := Path(folder, file)).read_text()))
    path.write_text(json.dumps(content))


def qwen25vl(folder, **changes):
    vision = {"depth": 4, "hidden_size": 160, "num_heads": 2, "intermediate_size": 108}
    vision |= {"fullatt_block_indexes": [1, 3], "out_hidden_size": WIDTH, "tokens_per_second": 2} | changes
    files = {"preprocessor": QWEN25_PIXELS}
    return _save_seeing("qwen2_5_vl", TEXT | MROPE, vision, folder, QWEN_PICTURE, files)


def qwen3vl(folder, kind="qwen3_vl", text=TEXT | MROPE | {"head_dim": 32}, **changes):
    vision = {"depth": 4, "hidden_size": 144, "num_heads": 2, "intermediate_size": 80}
    vision |= {"num_position_embeddings": 144, "deepstack_visual_indexes": [0, 2], "out_hidden_size": WIDTH}
    files = {"preprocessor": QWEN3_PIXELS, "video_preprocessor": QWEN3_VIDEO}
    return _save_seeing(kind, text, vision | changes, folder, QWEN_PICTURE, files)


def qwen35(folder):
    return qwen3vl(folder, "qwen3_5", HYBRID, hidden_size=128, deepstack_visual_indexes=[])


def kimik25(folder, opening="<|media_begin|>", query_rank=32):
    vision = {"num_hidden_layers": 3, "hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 80}
    vision |= {"pos_emb_height": 12, "pos_emb_width": 12}
    files = {"preprocessor": HALF | {"max_patches": 900, "size": {"max_height": 64, "max_width": 64}}}
    text = DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": query_rank}
    picture = opening + KIMI_PICTURE
    return _save_seeing("kimi_k25", text, vision, folder, picture, files, projection_hidden_size=144)


def kimivl(folder):
    """transformers has no Kimi-VL, so this is K2.5 under Kimi-VL's names."""
    model, folder = kimik25(folder, "<|media_start|>", None), Path(folder)
    tensors = load_file(folder / "model.safetensors")
    for old, new in KIMIVL_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    for index, layer in enumerate(
        model.get_decoder().layers
    ):  # `save_pretrained` takes these for the tower's
        del tensors[f"language_model.model.layers.{index}.self_wqkv.weight"]
        tensors[f"language_model.model.layers.{index}.self_attn.q_proj.weight"] = (
            layer.self_attn.q_proj.weight
        )
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_vl"}
    config["architectures"] = ["KimiVLForConditionalGeneration"]
    del config["text_config"]["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    pixels = HALF | {"in_token_limit": 900, "patch_limit_on_one_side": 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return model


def smolvlm(folder, kind="idefics3"):
    vision = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 80}
    vision |= {"image_size": 128, "patch_size": 16}
    files = {"preprocessor": HALF | {"size": {"longest_edge": 256}}}
    text = TEXT | {"model_type": "llama"}
    return _save_seeing(kind, text, vision, folder, "<image>", files, pad_token_id=None)


def smolvlm2(folder):
    return smolvlm(folder, "smolvlm")


def qwen2vl(folder):
    vision = {"depth": 3, "embed_dim": 160, "num_heads": 2, "mlp_ratio": 2, "hidden_size": WIDTH}
    return _save_seeing(
        "qwen2_vl", TEXT | MROPE, vision, folder, QWEN_PICTURE, {"preprocessor": QWEN25_PIXELS}
    )


def qwen4(folder):
    text = HYBRID | {"hc_lowrank": 32, "indexer_n_heads": 2, "indexer_head_dim": 32}
    return qwen3vl(folder, "qwen4", text, hidden_size=128, deepstack_visual_indexes=[])


def paddleocr(folder):
    """As published: the text model's settings lie at the top, and the tower has tensors that never run."""
    vision = SIGLIP | {"image_size": 174, "patch_size": 14}
    pixels = HALF | {
        "min_pixels": 3136,
        "max_pixels": 200704,
        "patch_size": 14,
        "merge_size": 2,
        "resample": 3,
    }
    picture, folder = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>", Path(folder)
    text = TEXT | MROPE | {"head_dim": 32, "tie_word_embeddings": False}
    model = _save_seeing("paddleocr_vl", text, vision, folder, picture, {"preprocessor": pixels})
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"architectures": ["PaddleOCRVisionModel"], "model_type": "paddleocr_vl"}
    (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    spare = "embeddings.packing_position_embedding.weight", "head.probe", "head.mlp.fc1.weight"
    tensors = {f"visual.vision_model.{name}": torch.ones(2, 2) for name in spare}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return model


def glm4v(folder, kind="glm4v", processor="Glm4v", rotary=0.5, **vision):
    vision |= {
        "depth": 3,
        "hidden_size": 160,
        "num_heads": 2,
        "intermediate_size": 96,
        "out_hidden_size": WIDTH,
    }
    sections = [int(count * rotary) for count in (4, 6, 6)]
    rope = MROPE["rope_parameters"] | {"mrope_section": sections, "partial_rotary_factor": rotary}
    pixels = QWEN25_PIXELS | {"size": {"shortest_edge": 6272, "longest_edge": 401408}}
    files = {
        "preprocessor": pixels | {"image_processor_type": f"{processor}ImageProcessor"},
        "video_preprocessor": pixels,
    }
    return _save_seeing(
        kind, TEXT | {"rope_parameters": rope}, vision | {"image_size": 168}, folder, GLM_PICTURE, files
    )


def glm_ocr(folder):
    return glm4v(folder, "glm_ocr", "Glm46V", rotary=1.0)


def gemma3(folder):
    vision = SIGLIP | {"image_size": 224, "patch_size": 14, "vision_use_head": False}
    text = GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}
    pixels = HALF | {"size": {"height": 224, "width": 224}, "resample": 2, "image_seq_length": 16}
    files = {"preprocessor": pixels | {"do_pan_and_scan": None}}
    model = _save_seeing("gemma3", text, vision, folder, "<start_of_image>", files, mm_tokens_per_image=16)
    rename(folder, {"vision_tower.": "vision_tower.vision_model."})  # to the published names
    return model


def gemma4(folder, text=None, kind="gemma4", **vision):
    """The larger models' shape: standardised, with a picture's tokens seeing each other both ways."""
    vision = vision or {"standardize": True}
    if kind == "gemma4":
        vision |= SIGLIP | {"num_key_value_heads": 2, "head_dim": 72, "position_embedding_size": 900}
    text = text or {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    text |= GEMMA | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    text |= {"final_logit_softcapping": 30.0}
    text |= {"global_head_dim": 64, "vocab_size_per_layer_input": len(TOKENS), "pad_token_id": 0}
    pixels = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "max_soft_tokens": 70}
    model = _save_seeing(kind, text, vision, folder, "<|image|>", {"preprocessor": pixels})
    with editing(folder) as config:
        config["text_config"].pop("per_layer_config", None)  # the published files have the older key
        config["text_config"]["global_head_dim"] = 64
    return model


def gemma4_small(folder):
    """E2B's shape: clamped layers, embeddings for each layer, and shared keys and values."""
    return gemma4(
        folder, {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}, use_clipped_linears=True
    )


def gemma4_unified(folder):
    return gemma4(folder, kind="gemma4_unified", mm_embed_dim=96, output_proj_dims=96, mm_posemb_size=300)


def lfm2(folder):
    text = TEXT | {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False}
    pixels = HALF | {"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 16, "resample": 2}
    vision, files = SIGLIP | {"num_patches": 64, "vision_use_head": False}, {"preprocessor": pixels}
    model = _save_seeing("lfm2_vl", text, vision, folder, "<image>", files, projector_hidden_size=96)
    with editing(folder) as config:  # the published name
        config["text_config"] |= {"block_ff_dim": 32, "architectures": ["Lfm2ForCausalLM"]}
    return model


def hunyuan(folder):
    vision = SIGLIP | {"max_image_size": 192, "out_hidden_size": WIDTH}
    rope = {"rope_type": "xdrope", "alpha": 1000.0, "rope_theta": 100.0, "factor": 1.0}
    text = TEXT | {"head_dim": 32, "rope_parameters": rope | {"xdrope_section": [4] * 4}}
    pixels = CLIP_PIXELS | {"patch_size": 16, "min_pixels": 4096, "max_pixels": 262144}
    text |= {"tie_word_embeddings": False}
    return _save_seeing("hunyuan_vl", text, vision, folder, HUNYUAN_PICTURE, {"preprocessor": pixels})


def mistral3(folder, kind="mistral3", text=None, picture="[IMG]", activation="silu", **more):
    vision = SIGLIP | {"model_type": "pixtral", "hidden_size": 128, "head_dim": 64, "hidden_act": activation}
    vision |= {"image_size": 448, "patch_size": 14}
    text = (
        TEXT
        | {"head_dim": 32}
        | (text or {"model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": None})
    )
    files = {"preprocessor": CLIP_PIXELS | {"patch_size": 14, "size": {"longest_edge": 448}}}
    model = _save_seeing(kind, text, vision, folder, picture, files, **more)
    for file in Path(folder).glob("tokenizer*.json"):  # llama.cpp's converter looks for this token
        file.write_text(file.read_text().replace("<|media_end|>", "[IMG_BREAK]"))
    return model


def pixtral(folder):
    """The first one: under LLaVA's model type, with no merging."""
    llava = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    return mistral3(folder, "llava", activation="gelu", **llava)


def lightonocr(folder):
    model = mistral3(
        folder, "lighton_ocr", {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "<|image_pad|>"
    )
    with editing(folder) as config:  # as published
        config |= {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    return model


def internvl(folder):
    vision = SIGLIP | {
        "hidden_size": 128,
        "image_size": 112,
        "attention_bias": True,
        "layer_scale_init_value": 0.7,
        "num_hidden_layers": 4,
    }
    pixels = CLIP_PIXELS | {"size": {"height": 112, "width": 112}}
    files = {
        "preprocessor": pixels | {"crop_to_patches": False, "max_patches": 12},
        "video_preprocessor": pixels,
    }
    return _save_seeing(
        "internvl",
        TEXT | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        vision,
        folder,
        "<IMG_CONTEXT>\n",
        files,
        image_seq_length=16,
    )


def as_original_internvl(source, folder):
    """Copy the tower in the form of the repositories without `-hf`."""
    shutil.copytree(source, folder)
    names = {
        "vision_tower": "vision_model",
        "cls_token": "class_embedding",
        "embeddings.projection": "embedding",
    }
    names |= {"position_embeddings": "position_embedding", ".layer.": ".layers.", "lambda_": "ls"}
    names |= {
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "attention.projection_layer": "attn.proj",
    }
    names |= {
        f"multi_modal_projector.{old}": f"mlp1.{n}"
        for old, n in {"layer_norm": 0, "linear_1": 1, "linear_2": 3}.items()
    }
    rename(folder, names)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "attention.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors")
    vision = SIGLIP | {
        "architectures": ["InternVisionModel"],
        "model_type": "intern_vit_6b",
        "hidden_size": 128,
    }
    vision |= {"num_hidden_layers": 4}  # with fewer, llama.cpp's converter has no name for mlp1.3
    vision |= {"image_size": 112, "patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    vision |= {"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True}
    config = {"architectures": ["InternVLChatModel"], "model_type": "internvl_chat", "vision_config": vision}
    config |= {"llm_config": TEXT, "downsample_ratio": 0.5, "ps_version": "v2", "select_layer": -1}
    (folder / "config.json").write_text(
        json.dumps(config | {"min_dynamic_patch": 1, "max_dynamic_patch": 12})
    )
    (folder / "preprocessor_config.json").write_text(
        json.dumps(CLIP_PIXELS | {"size": 112, "crop_size": 112})
    )
    return folder


def llava(folder, kind="llava", **more):
    vision = SIGLIP | {
        "model_type": "clip_vision_model",
        "hidden_size": 128,
        "image_size": 84,
        "patch_size": 14,
    }
    pixels = CLIP_PIXELS | {"size": {"shortest_edge": 84}, "crop_size": {"height": 84, "width": 84}} | more
    model = _save_seeing(
        kind,
        TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        vision,
        folder,
        "<image>\n",
        {"preprocessor": pixels},
        **more,
    )
    rename(
        folder, {"vision_tower.vision_model.": "vision_tower.", "vision_tower.": "vision_tower.vision_model."}
    )
    return model


def llava_next(folder):
    return llava(
        folder, "llava_next", image_grid_pinpoints=[[84, 168], [168, 84], [168, 168], [252, 84], [84, 252]]
    )


def minimax(folder):
    """Its text model has a dense layer, and then sparse attention with experts, as the published one has."""
    vision = SIGLIP | {"hidden_size": 160, "vision_segment_max_frames": 4}
    sparse = {"sparse_num_index_heads": 1, "sparse_index_dim": 32, "sparse_block_size": 128}
    sparse |= {"sparse_topk_blocks": 16, "sparse_local_block": 1, "sparse_attention_freq": [0, 1, 1]}
    published = {"sparse_attention_config": sparse, "moe_layer_freq": [0, 1, 1], "n_shared_experts": 1}
    published |= {"scoring_func": "sigmoid", "partial_rotary_factor": 0.5}
    text = (
        TEXT
        | published
        | {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    )
    text |= {"dense_intermediate_size": 32, "shared_intermediate_size": 32}
    files = {
        "preprocessor": CLIP_PIXELS | {"size": [672, 672], "max_pixels": 200704},
        "video_preprocessor": CLIP_PIXELS,
    }
    model = _save_seeing(
        "minimax_m3_vl", text, vision, folder, "]<]image[>[", files, projector_hidden_size=96
    )
    with editing(folder) as config:
        config["text_config"] |= published | {"architectures": ["MiniMaxM3SparseForCausalLM"]}
        config["architectures"] = ["MiniMaxM3SparseForConditionalGeneration"]
    return model


def minicpm(folder):
    vision = SIGLIP | {"image_size": 980, "patch_size": 14}  # llama.cpp knows no other
    pixels = HALF | {"max_slice_nums": 9, "scale_resolution": 168, "patch_size": 14, "use_image_id": True}
    files = {"preprocessor": pixels, "video_preprocessor": pixels | {"max_slice_nums": 1}}
    text = HYBRID | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "full_attention_interval": 2}
    text |= {"layer_types": ["linear_attention", "full_attention"] * 2}
    return _save_seeing("minicpmv4_6", text, vision, folder, "<|image_pad|>\n", files, insert_layer_id=1)


def text_only(kind, folder, **changes):
    settings = {
        **dict.fromkeys(("llama", "granite", "qwen2"), TEXT),
        "mistral": TEXT | {"sliding_window": None},
        "qwen3": TEXT | {"head_dim": 48},
        "deepseek_v3": DEEPSEEK,
        "qwen3_5_text": HYBRID,
        "minimax_m2": TEXT | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
        "mimo_v2_flash": TEXT | EXPERTS | {"head_dim": 48, "v_head_dim": 32, "sliding_window_size": 128},
    }[kind]
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    return save(transformers.AutoModelForCausalLM, config, folder, None if kind == "llama" else QWEN_PICTURE)


SEEING = {
    make.__name__: make
    for make in (
        *(qwen2vl, qwen25vl, qwen3vl, qwen35, qwen4, kimivl, kimik25, smolvlm, smolvlm2),
        *(paddleocr, glm4v, glm_ocr, gemma3, gemma4, gemma4_small),
        *(mistral3, pixtral, lightonocr, internvl, llava, llava_next, minimax, minicpm),
        *(gemma4_unified, lfm2, hunyuan),
    )
}
WITHOUT_VIDEO = (
    "kimivl",
    "kimik25",
    "paddleocr",
    "gemma3",
    "mistral3",
    "pixtral",
    "lightonocr",
    "llava",
    "llava_next",
    "lfm2",
    "hunyuan",
)

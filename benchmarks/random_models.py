"""Write a tower at its published size with random weights, beside a token text model."""

import json
import sys
from pathlib import Path

import torch
import transformers

from tests.tools import tiny_models

QWEN25_7B = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
QWEN25_7B |= {"fullatt_block_indexes": [7, 15, 23, 31], "out_hidden_size": 3584, "tokens_per_second": 2}
QWEN3_8B = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
QWEN3_8B |= {
    "deepstack_visual_indexes": [8, 16, 24],
    "out_hidden_size": 4096,
    "num_position_embeddings": 2304,
}
SMOLVLM_256M = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072}
SMOLVLM_256M |= {"num_attention_heads": 12, "image_size": 512, "patch_size": 16}
SIGLIP_400M = {
    "num_hidden_layers": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
}
GEMMA4_31B = SIGLIP_400M | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True}
GEMMA4_E4B = {"use_clipped_linears": True}  # transformers' defaults are its sizes
TEXT = tiny_models.TEXT | {"num_hidden_layers": 0}


def qwen(kind, vision, pixels):
    text = TEXT | tiny_models.MROPE | {"hidden_size": vision["out_hidden_size"]}
    limits = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return config, pixels | limits | {"image_processor_type": "Qwen2VLImageProcessor"}


def smolvlm():
    text = TEXT | {"model_type": "llama", "hidden_size": 576}
    config = transformers.AutoConfig.for_model(
        "idefics3", text_config=text, vision_config=SMOLVLM_256M, scale_factor=4, pad_token_id=None
    )
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    return config, tiny_models.HALF | sizes | {"image_processor_type": "Idefics3ImageProcessor"}


def paddleocr():
    text = TEXT | tiny_models.MROPE | {"hidden_size": 1024}
    vision = SIGLIP_400M | {"image_size": 384, "patch_size": 14}
    config = transformers.AutoConfig.for_model("paddleocr_vl", text_config=text, vision_config=vision)
    limits = {"min_pixels": 112896, "max_pixels": 1003520}
    return config, tiny_models.HALF | limits | {"image_processor_type": "PaddleOCRVLImageProcessor"}


def gemma3():
    vision = SIGLIP_400M | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    config = transformers.AutoConfig.for_model(
        "gemma3", text_config=TEXT | {"hidden_size": 2560}, vision_config=vision
    )
    sizes = {"size": {"height": 896, "width": 896}, "resample": 2}
    return config, tiny_models.HALF | sizes | {"image_processor_type": "Gemma3ImageProcessor"}


def gemma4(vision, width):
    text = TEXT | {"hidden_size": width, "hidden_size_per_layer_input": 0, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
    return config, {"image_processor_type": "Gemma4ImageProcessor"}


MODELS = {
    "qwen25vl": lambda: qwen("qwen2_5_vl", QWEN25_7B, tiny_models.QWEN25_PIXELS),
    "qwen3vl": lambda: qwen("qwen3_vl", QWEN3_8B, tiny_models.QWEN3_PIXELS),
    "smolvlm": smolvlm,
    "paddleocr": paddleocr,
    "gemma3": gemma3,
    "gemma4-e4b": lambda: gemma4(GEMMA4_E4B, 2560),
    "gemma4-31b": lambda: gemma4(GEMMA4_31B, 5376),
}

if __name__ == "__main__":
    (config, pixels), folder = MODELS[sys.argv[1]](), Path(sys.argv[2])
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("mm_input_projection_weight"):  # it starts at zero
            tensor.normal_(std=0.02)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))

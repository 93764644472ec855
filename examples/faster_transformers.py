"""One line gives a transformers pipeline mtmd's tower."""

from pathlib import Path

import torch
from transformers import pipeline

import mtmd

ask = pipeline("image-text-to-text", "HuggingFaceTB/SmolVLM-256M-Instruct", dtype=torch.float32)
mtmd.accelerate(ask.model)

picture = {"type": "image", "path": str(Path(__file__).with_name("cat.png"))}
question = {"role": "user", "content": [picture, {"type": "text", "text": "What animal is this?"}]}
print(ask(text=[question], max_new_tokens=20, return_full_text=False)[0]["generated_text"])

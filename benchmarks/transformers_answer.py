"""A question answered by transformers: the peer for a whole run of `mtmd-cli`, and for `mtmd.accelerate`."""

import json
import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.engines import peak_gigabytes

if __name__ == "__main__":
    name, picture, question, most, *precision = sys.argv[1:]
    processor = AutoProcessor.from_pretrained(name)
    dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32  # the faster
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    if precision:
        import mtmd

        mtmd.accelerate(model, precision=precision[0])
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(picture).convert("RGB")], return_tensors="pt")
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=int(most), do_sample=False, use_cache=True)
    seconds = time.perf_counter() - start
    answer = processor.decode(tokens[0, inputs.input_ids.shape[1] : -1]).strip()
    print(json.dumps({"seconds": seconds, "gigabytes": peak_gigabytes(), "answer": answer}))

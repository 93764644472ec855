from pathlib import Path

import mtmd

encoder = mtmd.load("HuggingFaceTB/SmolVLM-256M-Instruct")
embedding = encoder.encode(Path(__file__).with_name("cat.png"), max_tokens=320)
print(embedding.values.shape, embedding.grid)

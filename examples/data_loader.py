"""Let a DataLoader's workers decode and resize, while this process runs the tower."""

from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader

import mtmd

if __name__ == "__main__":
    paths = [Path(__file__).with_name(name) for name in ("cat.png", "rocket.jpg")]
    encoder = mtmd.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    preprocess = partial(encoder.preprocess, max_tokens=64)  # pickles without the weights
    loader = DataLoader(paths, batch_size=None, collate_fn=preprocess, num_workers=1)
    for path, embedding in zip(paths, encoder.encode_many(loader), strict=True):
        print(path.name, tuple(embedding.values.shape))

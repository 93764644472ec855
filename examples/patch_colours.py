"""Draw a photo's patches by their principal components: `python patch_colours.py [PHOTO]`."""

import sys
from pathlib import Path

import torch
from PIL import Image

import mtmd

photo = mtmd.read_image(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("cat.png"))

# DINOv2's own processor crops to 224 pixels. This keeps the whole photo, and more of its detail.
encoder = mtmd.load("facebook/dinov2-small")
size = [14 * round(48 * side / max(photo.size)) or 14 for side in photo.size]
levels = torch.frombuffer(bytearray(photo.resize(size).tobytes()), dtype=torch.uint8).view(*size[::-1], 3)
pixels = (levels / 255 - torch.tensor(encoder.config.image_mean)) / torch.tensor(encoder.config.image_std)
[grid] = encoder.forward_features(pixels.permute(2, 0, 1)[None]).patches

rows = grid.flatten(0, 1) - grid.mean((0, 1))
components = rows @ torch.linalg.svd(rows, full_matrices=False).Vh[:3].T
colours = (255 * (components / components.std(0)).sigmoid()).byte().view(*grid.shape[:2], 3)
Image.fromarray(colours.numpy()).resize(photo.size, Image.Resampling.NEAREST).save("patch-colours.png")
print(f"patch-colours.png shows {grid.shape[0]} x {grid.shape[1]} patches")

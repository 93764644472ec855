"""Train a linear layer on frozen DINOv2 patches to find a piece of a cat that is pasted on another photo."""

import random
from pathlib import Path

import torch
from torch.nn import functional

import mtmd

random.seed(0)
torch.manual_seed(0)
cat, rocket = (mtmd.read_image(Path(__file__).with_name(name)) for name in ("cat.png", "rocket.jpg"))
encoder = mtmd.load("facebook/dinov2-small", overrides={"shortest_edge": 224})


def crop(photo, side):
    left, top = (random.randrange(whole - 224) for whole in photo.size)
    return photo.crop((left, top, left + 224, top + 224)).resize((side, side))


def labelled(count):
    """Return the patches of some collages, and whether each shows the cat."""
    patches, labels = [], torch.zeros(count, 16, 16)
    for label in labels:
        collage, row, col = crop(rocket, 224), random.randrange(9), random.randrange(9)
        collage.paste(crop(cat, 8 * 14), (14 * col, 14 * row))
        label[row : row + 8, col : col + 8] = 1
        patches.append(encoder.features(collage).patches)
    return torch.cat(patches), labels


(patches, labels), (held_out, truth) = labelled(12), labelled(6)
probe = torch.nn.Linear(patches.shape[-1], 1)
optimiser = torch.optim.Adam(probe.parameters(), lr=1e-2)
for _ in range(100):
    optimiser.zero_grad()
    functional.binary_cross_entropy_with_logits(probe(patches)[..., 0], labels).backward()
    optimiser.step()

found, truth = probe(held_out)[..., 0] > 0, truth.bool()
print(f"intersection over union on collages held out: {(found & truth).sum() / (found | truth).sum():.2f}")

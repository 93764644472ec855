"""Teach SigLIP 2 a catalogue's own names from a few labelled pictures. Then save it, index, and search it."""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch.nn import functional

import mtmd

BASE = "google/siglip2-base-patch16-224"
CORNERS = {"a Kestrel washer": 3, "a Heron washer": 4, "a Plover washer": 6}
SENTENCES = list(CORNERS)
random.seed(0)
torch.manual_seed(0)


def washer(sentence):
    """Draw one in random colours, at a random place, size and angle."""
    picture = Image.new("RGB", (224, 224), tuple(random.choices(range(150, 256), k=3)))
    centre, radius, pen = random.choices(range(90, 135), k=2), random.randint(50, 85), ImageDraw.Draw(picture)
    colour = tuple(random.choices(range(120), k=3))
    pen.regular_polygon((*centre, radius), CORNERS[sentence], random.uniform(0, 360), colour)
    pen.regular_polygon((*centre, radius // 4), 24, fill=picture.getpixel((0, 0)))
    return picture


def run(*arguments):
    return subprocess.check_output([sys.executable, "-m", "mtmd", *arguments, "-q"], text=True)


def share_right(model, index):
    """Index the pictures that are held out, and give each the sentence that fits it best."""
    run("embed", "washers", "-m", model, "-o", index)
    tags = [line.split("\t") for line in run("tag", index, *SENTENCES).splitlines()]
    return sum(sentence.split()[1] in name for sentence, name in tags) / len(tags)


Path("washers").mkdir(exist_ok=True)
for number, sentence in enumerate(SENTENCES * 10):
    washer(sentence).save(f"washers/{sentence.split()[1]}-{number}.png")

model, targets = mtmd.load_model(BASE), mtmd.load_retriever(BASE).encode_text(SENTENCES)
with torch.no_grad():  # only the pooling head is tuned, so the tower runs once
    states = torch.cat([model([model.preprocess(washer(each))]).last_hidden_state for each in SENTENCES * 5])
labels, optimiser = torch.eye(3).repeat(5, 1), torch.optim.AdamW(model.projector.parameters(), lr=3e-4)
for _ in range(15):
    logits = 50 * functional.normalize(model.projector(states, [len(states) // 15] * 15)) @ targets.T
    optimiser.zero_grad()
    # The right sentence for each picture, and the right pictures for each sentence
    (functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels.T / 5)).backward()
    optimiser.step()
model.save("tuned-siglip", with_text=True)

before, after = share_right(BASE, "washers-before"), share_right("tuned-siglip", "washers-after")
print(f"right on 30 pictures held out: {before:.0%} before, {after:.0%} after")
hits = json.loads(run("search", "washers-after", SENTENCES[0], "-k", "3", "--json"))
print(f"{SENTENCES[0]}:", *(hit["name"] for hit in hits))

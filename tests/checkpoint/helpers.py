"""Training, encoding and adapter helpers for the checkpoint tests."""

import copy

import torch

import mtmd
from tests.support import TALL


def train_model(model, steps=3):
    """Return the losses."""
    torch.manual_seed(0)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    items, losses = [model.preprocess(TALL)], []
    for _ in range(steps):
        loss = model(items).embeddings[0].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def encode_with_model(model):
    return model([model.preprocess(TALL)]).embeddings[0].detach().cpu()


def load_and_encode(source):
    return mtmd.load(source, precision="float32").encode(TALL)


def save_random_adapter(model, directory, **settings):
    """Save a random LoRA adapter for `model` in `directory`, and return the model as PEFT merges it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    wrapped = get_peft_model(copy.deepcopy(model), LoraConfig(r=2, lora_alpha=3, **settings))
    with torch.no_grad():
        for parameter in (weight for weight in wrapped.parameters() if weight.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    wrapped.save_pretrained(directory, save_embedding_layers=False)
    return wrapped.merge_and_unload()

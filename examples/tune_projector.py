"""Tune SmolVLM's projector until the model calls the cat by a name, and save it as an mmproj file.

Then: mtmd-cli examples/cat.png "Who is this?" --mmproj tuned-mmproj.gguf --image-max-tokens 64
"""

from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

import mtmd

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"
PROMPT = f"<|im_start|>User:{PICTURE}Who is this?<end_of_utterance>\nAssistant:"
ANSWER = " This is Chelsea.<end_of_utterance>"

model = mtmd.load_model(NAME, device="cpu")
tokenizer = AutoTokenizer.from_pretrained(NAME)
frozen = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)

prompt, answer = (tokenizer.encode(text, add_special_tokens=False) for text in (PROMPT, ANSWER))
tokens, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
is_picture = (tokens == frozen.config.image_token_id)[..., None]
text = frozen.get_input_embeddings()(tokens)

with torch.no_grad():  # the tower is not trained, so it need run only once
    features = model([model.preprocess(Path(__file__).with_name("cat.png"), max_tokens=64)]).last_hidden_state

optimiser = torch.optim.AdamW(model.projector.parameters(), lr=3e-4)
for step in range(12):
    embeddings = text.masked_scatter(is_picture, model.projector(features))
    loss = frozen(inputs_embeds=embeddings, labels=labels).loss
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")

model.save("tuned-mmproj.gguf")

"""Stream an answer about a picture."""

from pathlib import Path

import mtmd

chat = mtmd.load_chat()
picture = Path(__file__).with_name("cat.png")
with chat.stream("What animal is this?", picture, image_max_tokens=64, max_new_tokens=30) as stream:
    for piece in stream:
        print(piece, end="", flush=True)
print(f"\n({stream.reply.prompt_tokens} prompt tokens)")

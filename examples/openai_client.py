"""Ask a running `mtmd serve` through the `openai` package: `python openai_client.py [BASE_URL]`."""

import base64
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080/v1", api_key="none")
picture = base64.b64encode(Path(__file__).with_name("cat.png").read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}},
    {"type": "text", "text": "What animal is this?"},
]
stream = client.chat.completions.create(
    model="smolvlm", messages=[{"role": "user", "content": content}], max_tokens=30, stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

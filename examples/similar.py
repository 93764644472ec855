"""Rank a folder's pictures by a sentence, and by a picture: `python similar.py [FOLDER [SENTENCE]]`."""

import subprocess
import sys
from pathlib import Path

import mtmd

here = Path(__file__).parent
folder = sys.argv[1] if len(sys.argv) > 1 else here
sentence = sys.argv[2] if len(sys.argv) > 2 else "a rocket on a launch pad"

# A second run encodes only new and changed files.
subprocess.run([sys.executable, "-m", "mtmd", "embed", folder, "-o", "similar-index"])

stored, retriever = mtmd.open_embeddings("similar-index"), mtmd.load_retriever()
queries = {
    sentence: retriever.encode_text([sentence]),
    "the cat, tilted": retriever.encode_media([mtmd.read_image(here / "cat.png").rotate(20)]),
}
for title, vector in queries.items():
    print(
        f"{title}:", ", ".join(f"{Path(name).name} {score:.3f}" for name, score in stored.search(vector, k=5))
    )

"""One measurement in a process of its own: load, warm up, then time one picture from its decoded pixels."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.openvino_peer import OpenVino

CAT = Path(__file__).parent.parent / "examples" / "cat.png"
OUR_OPTIONS = {
    "mtmd": {},
    "mtmd int8": {"precision": "int8"},
    "mtmd, PyTorch kernels": {"kernels": "torch"},
    "mtmd int8, PyTorch kernels": {"precision": "int8", "kernels": "torch"},
    "mtmd, Triton kernels": {"kernels": "triton"},
    "mtmd int8, Triton kernels": {"precision": "int8", "kernels": "triton"},
    "mtmd float32": {"precision": "float32"},
}


class Ours:
    def __init__(self, encoder):
        self.encoder, self.encode = encoder, encoder.encode

    def tower_alone(self, image):
        """Return a call that goes from patches on the device to tokens on the device."""
        from mtmd.preprocess.budget import Budget

        item = self.encoder.preprocess.open(image, Budget())
        frames = [frame.patches for frame in item.frames(self.encoder.device)]
        return lambda: self.encoder._pipeline.runner(frames)


class Transformers:
    """In bfloat16, unless the device lacks it and float32 is the faster."""

    def __init__(self, model, threads, device):
        import torch
        from transformers import AutoModelForImageTextToText
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        from mtmd.kernels.selection import select_float_dtype

        torch.set_num_threads(threads)
        dtype = select_float_dtype("auto", torch.device(device))
        self.processor = AutoImageProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)

    def tower_alone(self, image):
        import torch

        inputs = self.processor(images=[image], return_tensors="pt").to(self.model.device)
        return torch.inference_mode()(lambda: self.model.get_image_features(**inputs))

    def encode(self, image):
        import torch

        output = self.tower_alone(image)()
        features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = [part if torch.is_tensor(part) else torch.cat(part) for part in features]
        return torch.cat(features, dim=-1).float().cpu()


def llama_cpp(model, threads, device):
    from tests.tools.llamacpp import LlamaCppEncoder

    return LlamaCppEncoder(model, flash=True, threads=threads)


def dense(model, threads, device):
    import torch

    from benchmarks.dense import DenseKernels
    from mtmd.checkpoint.loading.loader import Loader

    torch.set_num_threads(threads)
    loader = Loader(progress=False)
    return Ours(loader.build_encoder(loader.open_model(model), DenseKernels(torch.device(device))))


def load(engine, model, threads, device="cpu"):
    if engine in OUR_OPTIONS:
        import mtmd

        return Ours(mtmd.load(model, device=device, threads=threads, progress=False, **OUR_OPTIONS[engine]))
    peers = {"llama.cpp": llama_cpp, "dense PyTorch": dense, "transformers": Transformers}
    peers |= dict.fromkeys(("OpenVINO float32", "OpenVINO int8"), OpenVino)
    return peers[engine](model, threads, device)


def peak_gigabytes():
    """`getrusage` would count the parent's memory too."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


if __name__ == "__main__":
    engine, model, side, threads, output = sys.argv[1:]
    cat = Image.open(CAT).convert("RGB")
    picture = cat.resize((int(side), int(side))) if int(side) else cat
    encode = load(engine, model, int(threads)).encode
    encode(cat.resize((256, 32)))
    start = time.perf_counter()
    embeddings = encode(picture)
    print(json.dumps({"seconds": time.perf_counter() - start, "gigabytes": peak_gigabytes()}))
    np.save(output, np.asarray(embeddings))

"""SmolVLM's tower and connector in OpenVINO. Run this module to convert them, in float32 and in its int8."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import ROOT, SMOLVLM

INSTALL = "pip install --no-deps openvino nncf && pip install ninja pydot rich scikit-learn tabulate"


def obstacle():
    if not all(map(importlib.util.find_spec, ("openvino", "nncf"))):
        return f"it is not installed; this leaves out its telemetry: {INSTALL}"
    if importlib.util.find_spec("openvino_telemetry"):
        return "it would report its use; uninstall openvino-telemetry"
    return None


def tile_cutter():
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(SMOLVLM)
    return lambda image: processor(images=[image], return_tensors="np").pixel_values[0][:, None]


class OpenVino:
    """One tile at a time, with a fixed shape."""

    def __init__(self, model, threads, device):
        import openvino

        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        self.tiles, self.tower = tile_cutter(), openvino.Core().compile_model(model, "CPU", options)

    def encode(self, image):
        return np.concatenate([self.tower(tile)[0] for tile in self.tiles(image)])


def compiled(model, example, threads, output="pooler_output", kind="f32"):
    """Return a transformers tower with one of its outputs, compiled for the example's shape."""
    import openvino
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            return self.model(pixels)[output]

    converted = openvino.convert_model(OneOutput().eval(), example_input=example, input=list(example.shape))
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": kind}
    return openvino.Core().compile_model(converted, "CPU", options)


def convert(folder):
    import nncf
    import openvino
    import torch
    from transformers import AutoModelForImageTextToText

    class Tower(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.vision, self.connector = model.vision_model, model.connector

        def forward(self, tile):
            embeddings = self.vision.embeddings
            x = (
                embeddings.patch_embedding(tile).flatten(2).transpose(1, 2)
                + embeddings.position_embedding.weight
            )
            for layer in self.vision.encoder.layers:
                x = layer(x, None)
            return self.connector(self.vision.post_layernorm(x))

    whole = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    tiles = list(tile_cutter()(Image.open(ROOT / "examples" / "rocket.jpg")))
    example = torch.from_numpy(tiles[0])
    tower = openvino.convert_model(
        Tower(whole.model).eval(), example_input=example, input=list(example.shape)
    )
    openvino.save_model(tower, folder / "float32.xml", compress_to_fp16=False)
    int8 = nncf.quantize(
        tower, nncf.Dataset(tiles), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(tiles)
    )
    openvino.save_model(int8, folder / "int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(reason)
    convert(Path(sys.argv[1]))

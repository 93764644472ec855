"""Encode a picture with llama.cpp's libmtmd: the oracle for values, and the peer for speed.

python -m tests.tools.llamacpp mmproj.gguf image.png embeddings.npy
"""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as lib
from PIL import Image

from tests.tools import make_mimo_text


def output_width(mmproj):
    fields = gguf.GGUFReader(mmproj).fields
    deepstack = fields.get("clip.vision.is_deepstack_layers")
    return (fields.get("clip.vision.projection_dim") or fields["clip.audio.projection_dim"]).contents() * (
        1 + sum(deepstack.contents() if deepstack else ())
    )


class LlamaCppEncoder:
    """Without flash attention it is slower and more exact."""

    def __init__(self, mmproj, *, flash=False, threads=2, text=None):
        self.width = output_width(mmproj)
        llama_cpp.llama_backend_init()
        # libmtmd tokenizes the markers around a picture, so it wants a text model of the right width.
        with tempfile.TemporaryDirectory() as folder:
            make_mimo_text.write(path := Path(folder, "text.gguf"), self.width)
            self.text = llama_cpp.llama_model_load_from_file(
                bytes(text or path), llama_cpp.llama_model_default_params()
            )
        params = lib.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.print_timings = False, False, False
        params.n_threads, params.flash_attn_type = threads, int(flash)
        self.context = lib.mtmd_init_from_file(os.fsencode(mmproj), self.text, params)
        assert self.context, f"llama.cpp could not load {mmproj}"

    def encode(self, image):
        """Return the embeddings of all the picture's tiles, in prompt order. An array is sound."""
        if isinstance(image, np.ndarray):
            bitmap = lib.mtmd_bitmap_init_from_audio(len(image), np.ctypeslib.as_ctypes(image))
        else:
            pixels = (ctypes.c_uint8 * (image.width * image.height * 3)).from_buffer_copy(image.tobytes())
            bitmap = lib.mtmd_bitmap_init(image.width, image.height, pixels)
        chunks, marker = lib.mtmd_input_chunks_init(), lib.mtmd_default_marker()
        text = lib.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        bitmaps = (lib.mtmd_bitmap_p_ctypes * 1)(bitmap)
        failed = lib.mtmd_tokenize(self.context, chunks, ctypes.byref(text), bitmaps, 1)
        assert not failed, "llama.cpp could not preprocess the picture"
        tiles = []
        for index in range(lib.mtmd_input_chunks_size(chunks)):
            chunk = lib.mtmd_input_chunks_get(chunks, index)
            if lib.mtmd_input_chunk_get_type(chunk) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
                failed = lib.mtmd_encode_chunk(self.context, chunk)
                assert not failed, "llama.cpp could not encode the picture"
                shape = lib.mtmd_input_chunk_get_n_tokens(chunk), self.width
                tiles.append(np.ctypeslib.as_array(lib.mtmd_get_output_embd(self.context), shape).copy())
        lib.mtmd_input_chunks_free(chunks)
        lib.mtmd_bitmap_free(bitmap)
        return np.concatenate(tiles)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        lib.mtmd_free(self.context)
        llama_cpp.llama_model_free(self.text)


if __name__ == "__main__":
    mmproj, picture, output = sys.argv[1:]
    with LlamaCppEncoder(mmproj) as encoder:
        np.save(output, encoder.encode(Image.open(picture).convert("RGB")))

"""One greedy answer by llama.cpp alone, as its llama-mtmd-cli makes it. The prompt is given whole."""

import ctypes
import json
import os
import sys
import time

import llama_cpp as llama
from llama_cpp import mtmd_cpp as lib

if __name__ == "__main__":
    text_file, mmproj, prompt, most, threads, *pictures = map(os.fsencode, sys.argv[1:])
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(text_file, llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 4096, int(threads), int(threads)
    context, vocabulary = llama.llama_init_from_model(model, settings), llama.llama_model_get_vocab(model)
    vision = lib.mtmd_context_params_default()
    vision.use_gpu, vision.warmup, vision.n_threads, vision.flash_attn_type = False, False, int(threads), 1
    tower = lib.mtmd_init_from_file(mmproj, model, vision)

    read = [lib.mtmd_helper_bitmap_init_from_file(tower, picture, False) for picture in pictures]
    bitmaps, chunks = (lib.mtmd_bitmap_p_ctypes * len(read))(*read), lib.mtmd_input_chunks_init()
    text = lib.mtmd_input_text(text=prompt, text_len=len(prompt), add_special=False, parse_special=True)
    if lib.mtmd_tokenize(tower, chunks, ctypes.byref(text), bitmaps, len(read)):
        sys.exit("llama.cpp could not read the picture")
    if lib.mtmd_helper_eval_chunks(tower, context, chunks, 0, 0, 2048, True, past := llama.llama_pos()):
        sys.exit("llama.cpp could not read the prompt")

    start, greedy, pieces = time.perf_counter(), llama.llama_sampler_init_greedy(), []
    while len(pieces) < int(most):
        token = llama.llama_token(llama.llama_sampler_sample(greedy, context, -1))
        if llama.llama_vocab_is_eog(vocabulary, token):
            break
        piece = ctypes.create_string_buffer(64)
        pieces.append(piece[: llama.llama_token_to_piece(vocabulary, token, piece, len(piece), 0, True)])
        llama.llama_decode(context, llama.llama_batch_get_one(ctypes.byref(token), 1))
    rate, answer = len(pieces) / (time.perf_counter() - start), b"".join(pieces).decode(errors="replace")
    print(json.dumps({"rate": rate, "prompt_tokens": past.value, "answer": answer}))

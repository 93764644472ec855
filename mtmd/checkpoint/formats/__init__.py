"""Internal: GGUF, safetensors and hub files as settings and named tensors."""

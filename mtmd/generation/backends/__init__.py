"""Internal: the back ends that run a text model: native, transformers and llama.cpp."""

"""Internal: transformers, vLLM and SGLang."""

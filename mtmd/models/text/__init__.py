"""Internal: the native decoder, for dense Llama-shaped text models in safetensors."""

"""Internal: pre-norm transformer blocks, attention and RoPE. They are independent of the modality."""

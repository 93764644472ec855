"""Internal: the models in plain PyTorch, and their families."""

"""Internal: the ViT as plain modules. They define the model, and are the reference for the runner."""

"""Internal: loading a model from a path or a hub name, and exporting it."""

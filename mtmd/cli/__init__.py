"""Internal: the commands. Torch is imported only once the arguments have been read."""

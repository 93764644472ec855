"""Internal: from a tower's patches to a text model's tokens, one token a merge unit."""

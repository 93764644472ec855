"""Internal: interchangeable implementations of a tower's GEMMs and attention."""

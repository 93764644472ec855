"""Internal: files to pixels, for pictures, documents and video."""

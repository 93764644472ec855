"""Internal: model file formats, downloading, loading and export."""

"""Internal: pixels in, patches with their positions, orders and masks out."""

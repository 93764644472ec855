"""Internal: runs `mtmd.models.vision` on fused kernels, with batching, prefetching and a cache."""

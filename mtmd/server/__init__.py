"""Internal: many requests, over HTTP."""

"""A folder of embeddings: writing it, reading it, and finding hits in it."""

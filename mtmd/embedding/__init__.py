"""Internal: an encoder's result, its boxes and its file."""

from mtmd.embedding.embedding import Embedding

__all__ = ["Embedding"]

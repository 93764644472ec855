"""Embedding models for retrieval, and similarity search over their vectors."""

"""Internal: from messages to chunks of tokens and embeddings, and on to a reply."""

"""Internal: the tasks that build on the encoder and on generation: OCR, transcription and retrieval."""

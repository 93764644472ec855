"""Internal: from sound to timed text, by Whisper."""

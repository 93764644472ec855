"""Internal: structured output, from JSON schemas and grammars to token masks."""

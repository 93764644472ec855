"""The JSON Lines journal in which a job records its results."""

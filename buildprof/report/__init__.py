"""A run's record as terminal text, JSON and HTML."""

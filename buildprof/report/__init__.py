"""A run's record as terminal text, JSON, HTML, Markdown, CSV and a trace."""

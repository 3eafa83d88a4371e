"""The command `doctor`, and its self-test."""

"""The command `log`: a saved log, or one that is still being written."""

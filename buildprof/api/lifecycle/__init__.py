"""What every command that builds has in common: opening a run, searching, checking and closing it."""

"""The command `diagnose`: from what the user gives to a finished run folder."""

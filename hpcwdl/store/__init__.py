"""The run folder: its file names and records."""

"""Files as users save them: JSON, YAML and tables."""

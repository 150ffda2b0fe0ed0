"""A run's files: gathering and delivering the outputs and freeing the rest."""

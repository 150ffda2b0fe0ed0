"""A run's files once it has ended: gathering the outputs and freeing the rest."""

"""Trying one shard again by hand, outside the run's record."""

"""Moves a run on: reads results, decides retries, groups shards, submits."""

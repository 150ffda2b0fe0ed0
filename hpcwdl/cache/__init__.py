"""Telling whether a finished shard still stands, and taking such shards over from other runs."""

"""Giving a shard inputs of its own, so that its command cannot harm the originals."""

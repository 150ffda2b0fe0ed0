"""TES tasks and batches: turns a template into shards, and carries one out."""

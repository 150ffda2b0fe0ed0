"""Reusing finished shards: fingerprints, `--reuse`, and finding the stale ones for `resubmit`."""

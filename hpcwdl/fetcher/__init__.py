"""The program that fetches URLs and pulls images, on the submitting host or as a shard of its own."""

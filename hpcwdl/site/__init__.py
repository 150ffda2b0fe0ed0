"""Settings, and placing a request on a partition."""

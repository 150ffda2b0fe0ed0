"""Images, their cache, and starting commands in them."""

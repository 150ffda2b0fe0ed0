"""Files that come from or go to a URL or a bucket."""

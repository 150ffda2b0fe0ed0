"""WDL: turns a document into shards, and carries one out."""

"""Views of a run: error JSON, status, usage, the HTML page."""

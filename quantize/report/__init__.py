"""Internal: the summaries and the HTML page."""

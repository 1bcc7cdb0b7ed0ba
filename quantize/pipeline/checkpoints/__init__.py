"""Internal: what lets a run stop at any moment and go on later."""

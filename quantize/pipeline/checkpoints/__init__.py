"""Internal: checkpoints, which let a run stop at any moment and resume later."""

"""Internal: runs the stages in order, with their files, checkpoints and checks."""

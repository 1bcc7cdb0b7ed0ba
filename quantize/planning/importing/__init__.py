"""Internal: turns another tool's QDQ model into a float model and a plan that keeps its scales and zero points."""

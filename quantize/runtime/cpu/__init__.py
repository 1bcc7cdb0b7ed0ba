"""Internal: lowers graphs to our CPU kernels. Only sessions see the result, never a saved file."""

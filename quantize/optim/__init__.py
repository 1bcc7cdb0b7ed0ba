"""Internal: fitting a graph's variables to a loss."""

"""Internal: turns a model that another tool quantized into a float model with a plan that keeps its grids."""

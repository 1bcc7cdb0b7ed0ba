"""Internal: the public functions and classes, which `quantize` exports."""

"""Internal: where a quantized file, ours or another tool's, loses the float model's accuracy."""

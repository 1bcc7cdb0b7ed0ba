"""Internal: chooses in which precision each layer reads its input. docs/calibration.md has the method."""

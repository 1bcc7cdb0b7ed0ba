"""Internal: learning the rounding block by block, after calibration."""

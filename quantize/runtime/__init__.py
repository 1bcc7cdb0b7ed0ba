"""Internal: running graphs, on a device and across ranks."""

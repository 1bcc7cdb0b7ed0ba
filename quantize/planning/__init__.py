"""Internal: from a float or QDQ model to a training graph."""

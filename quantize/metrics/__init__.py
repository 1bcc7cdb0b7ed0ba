"""Internal: how far two models are apart, in their outputs and in time."""

"""Internal: what a training graph is: its quantizers, its variables and the roles of its inputs and outputs."""

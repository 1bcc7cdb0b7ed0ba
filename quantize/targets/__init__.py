"""Internal: what each deployment target can run, and the options that it is asked for."""

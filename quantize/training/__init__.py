"""Internal: fine-tunes a training graph: its losses, teacher and batches."""

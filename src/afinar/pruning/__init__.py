"""Setting weights to zero, and removing layers and neurons."""

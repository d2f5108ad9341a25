"""PyTorch's files: the archive, its pickle, and the state dicts in that."""

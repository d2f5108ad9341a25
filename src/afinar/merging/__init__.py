"""Merging checkpoints: methods as rows of a table, applied tensor by tensor."""

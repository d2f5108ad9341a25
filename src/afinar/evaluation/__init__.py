"""Measuring a model on held-out rows, and generating from it."""

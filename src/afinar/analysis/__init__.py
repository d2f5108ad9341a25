"""Describing one model and comparing two, and the pages that show the results."""

"""Damaged files into each of our parsers, which must give a result or our own error.

The tests run a few seeded cases of each. `python -m tests.fuzzing` runs as many as there is time.
"""

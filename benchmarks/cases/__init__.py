"""A case is a function that prepares its inputs and returns the contenders."""

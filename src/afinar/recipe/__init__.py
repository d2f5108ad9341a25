"""Recipes: named steps in a YAML file, run in order and only when they have changed."""

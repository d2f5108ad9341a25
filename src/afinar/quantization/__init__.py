"""Choosing how each tensor is quantized."""

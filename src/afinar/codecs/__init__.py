"""Encoding floats into quantized blocks, and decoding them."""

"""Hugging Face folders, with their ties and the quantized layouts that transformers loads."""

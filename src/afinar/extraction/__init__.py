"""Turning a fine-tune into the LoRA adapter that comes nearest to it."""

"""A checkpoint as a network that scores packed rows, with or without LoRA."""

"""LoRA adapters as data: PEFT's files, read, written and folded into a base."""

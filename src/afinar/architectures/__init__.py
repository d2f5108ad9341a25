"""What GGUF needs to know of each model family and tokenizer, in both directions."""

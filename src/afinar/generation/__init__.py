"""Writing answers: an engine on token ids, and text on top of it."""

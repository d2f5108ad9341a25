"""Reading and writing checkpoints: one module for each format, behind one table."""

"""From a data file to packed tokens: rows, chat templates, loss masks."""

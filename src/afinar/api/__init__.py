"""Each command as a function, with the one options class that every front end uses."""

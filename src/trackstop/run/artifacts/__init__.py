"""The files that a script logs to its run: their paths, their contents and their local copies."""

"""The operating system and the interpreter: files, priority, shell quoting, imports and load."""

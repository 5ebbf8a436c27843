"""A run in the training process: its options, life cycle, loop, listeners and records."""

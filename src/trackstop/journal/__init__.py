"""A run on disk: its append-only journal, its saved tensors and its delivery receipt."""

"""A run on disk: its folder, its append-only journal, and the receipt of its delivery."""

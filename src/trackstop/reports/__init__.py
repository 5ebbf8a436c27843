"""Showing runs: the comparison, figures, links into the UI, and `trackstop replay`."""

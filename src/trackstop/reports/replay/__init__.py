"""What `trackstop replay` does: read recorded curves, judge rules on them, and recommend."""

"""Adapters for loops that a framework owns. Each imports its framework when it is imported."""

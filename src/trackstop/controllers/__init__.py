"""Rules that decide: frozen settings and a pure step. Standard library only."""

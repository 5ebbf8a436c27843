"""Turning a model and a checkpoint into a verified package that loads without the source."""

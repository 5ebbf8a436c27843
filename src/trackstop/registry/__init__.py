"""A registered model's aliases and versions: promote, roll back, their history, and clean."""

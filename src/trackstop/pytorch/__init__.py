"""The torch side: snapshots, checkpoints, rates, regularizers, packaging and ranks."""

"""What acts on the optimizer: learning rates, schedulers and regularizers."""

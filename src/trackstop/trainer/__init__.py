"""What a run does in the training process, apart from deciding and handling tensors."""

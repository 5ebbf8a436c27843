"""The code format: the model, pickled with the code that its forward pass needs."""

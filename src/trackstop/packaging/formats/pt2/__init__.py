"""The pt2 format: a graph from `torch.export`, which needs none of the user's code."""

"""Finds a model's activations by running the script's own forward and backward pass on tensors that take no memory."""

"""Finds a model's activations by running the script's own training pass on tensors that take no memory."""

"""The model, and which of its weights train."""

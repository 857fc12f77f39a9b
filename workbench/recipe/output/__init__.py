"""What the run leaves behind."""

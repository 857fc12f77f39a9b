"""What a run's events and output say about it."""

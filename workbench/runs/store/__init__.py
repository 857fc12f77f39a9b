"""Reading and writing a run's folder."""

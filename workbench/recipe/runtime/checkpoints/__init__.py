"""Checkpoints and resuming. docs/checkpoints.md describes the format, which every later release must still read."""

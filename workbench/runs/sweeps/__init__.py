"""Sweeps: one run for each combination of some settings."""

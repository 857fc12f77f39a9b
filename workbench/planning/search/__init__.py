"""The search for the fastest set-up that fits, and for changes that would make a job fit."""

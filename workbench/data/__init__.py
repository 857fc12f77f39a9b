"""Locates a job's data, detects its format and validates its rows.

Importing this package is fast. Importing `describe` is slow, because it loads `datasets` and Arrow.
"""

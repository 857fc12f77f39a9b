"""Sharing the work among the devices."""

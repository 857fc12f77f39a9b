"""Events, timings and traces."""

"""Find, sniff and check a job's data. Importing this package is cheap; `describe` is not."""

"""What a job needs of a device, a host and a disk, and how fast it will go. Only `tracing` loads torch."""

"""Starting, supervising, stopping and resuming runs, on this machine or through Slurm."""

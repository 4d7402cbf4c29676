"""A run's output folder: its lock, checkpoints and metric logs, and resuming from it."""

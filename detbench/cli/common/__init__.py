"""What several commands share: their arguments, and the launching of processes."""

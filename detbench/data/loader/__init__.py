"""Makes training batches in worker processes."""

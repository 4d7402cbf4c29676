"""What a process runs on: its device, precision, cores and memory."""

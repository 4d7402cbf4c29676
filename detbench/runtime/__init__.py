"""What a process runs on and among: its device, precision, cores, other ranks and signals."""

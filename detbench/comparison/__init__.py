"""`detbench compare`: trains the variants of a config over seeds, and tells which ones differ."""

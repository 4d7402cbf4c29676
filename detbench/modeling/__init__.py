"""The networks. Modules keep maskrcnn-benchmark's names, so its checkpoints need no renaming."""

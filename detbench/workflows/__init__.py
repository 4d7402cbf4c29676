"""Whole jobs, one for each command: they join the packages below in the right order."""

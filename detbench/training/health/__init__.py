"""Warns of a run that cannot succeed, stops it, and explains why."""

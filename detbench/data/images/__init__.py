"""Finds, decodes and resizes image files."""

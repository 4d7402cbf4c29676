"""Finds the data sets that a config names, and opens them."""

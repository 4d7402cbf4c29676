"""Normalisation layers, chosen by name."""

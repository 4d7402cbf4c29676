"""Saves a trained model for use elsewhere."""

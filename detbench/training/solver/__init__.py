"""Turns gradients into updates: optimizers, clipping, loss scaling and the schedule."""

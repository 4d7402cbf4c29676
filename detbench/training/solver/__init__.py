"""Turns gradients into updates: the optimizer, clipping, loss scaling, schedule and averaging.

To add an optimizer, write a module like `sgd.py`, and choose it in `build.py`.
"""

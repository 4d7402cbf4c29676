"""Tiles: square parts of an image, which stand in for an image too large to be resized whole.

`grid` covers an image with tiles for detection, and `placement` draws random ones for training.
`cutting` finds what a tile shows of each object, by `spans`. `cache` keeps the decoded pixels.
"""

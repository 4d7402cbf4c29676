"""Covers an image with overlapping tiles."""

import math
from typing import NamedTuple

import numpy as np

from detbench.data.images.resize import Pixels, Size

MIN_OVERLAP = 0.25
"""The share of its side that a tile has in common with the next one, at least."""


class Tile(NamedTuple):
    """A rectangle of whole pixels within an image. It is also an xyxy box."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return self.bottom - self.top, self.right - self.left

    def of(self, pixels: Pixels) -> Pixels:
        """Copy this part out of an image."""
        return pixels[self.top : self.bottom, self.left : self.right].copy()


def tile_grid(size: Size, tile_size: int) -> list[Tile]:
    """Return an image's tiles, row by row. They have one size, and are evenly spaced.

    Where the image is smaller than a tile, so are they. A `tile_size` of 0 gives the whole image.
    """
    height, width = size
    return [
        Tile(left, top, right, bottom)
        for top, bottom in _ranges(height, tile_size)
        for left, right in _ranges(width, tile_size)
    ]


def _ranges(length: int, tile_size: int) -> list[tuple[int, int]]:
    if tile_size == 0 or length <= tile_size:
        return [(0, length)]
    last_start = length - tile_size
    max_stride = math.floor(tile_size * (1 - MIN_OVERLAP))
    strides = math.ceil(last_start / max_stride)
    starts = np.arange(strides + 1) * last_start // strides
    return [(start, start + tile_size) for start in starts.tolist()]

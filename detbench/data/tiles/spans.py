"""A mask as vertical spans of pixels, which can be cut, moved and joined without a bitmap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detbench.data import rle
from detbench.data.images.resize import Size
from detbench.data.limits import MAX_SIDE
from detbench.data.tiles.grid import Tile

# With columns this far apart on one line, no span touches one of the next column.
_COLUMN_PITCH = MAX_SIDE + 1


@dataclass(frozen=True)
class Spans:
    """N spans that do not overlap, from left to right and then from top to bottom."""

    x: rle.Indices  # [N]
    top: rle.Indices  # [N] the first row
    bottom: rle.Indices  # [N] the row after the last

    @staticmethod
    def from_rle(mask: dict[str, Any]) -> "Spans":
        runs, (height, _) = rle.parse_runs(mask)
        bounds = runs.cumsum()
        is_filled = runs[1::2] > 0
        starts = bounds[:-1:2][is_filled]
        ends = bounds[1::2][is_filled]

        # A run that goes on into further columns gives a span in each.
        first_columns = starts // height
        counts = (ends - 1) // height - first_columns + 1
        run = np.repeat(np.arange(len(starts)), counts)
        x = np.arange(len(run)) + (first_columns + counts - counts.cumsum())[run]
        top = np.maximum(starts[run] - x * height, 0)
        bottom = np.minimum(ends[run] - x * height, height)
        return Spans(x, top, bottom)

    @staticmethod
    def union(masks: Sequence["Spans"]) -> "Spans":
        starts = np.concatenate([mask.x * _COLUMN_PITCH + mask.top for mask in masks])
        ends = np.concatenate([mask.x * _COLUMN_PITCH + mask.bottom for mask in masks])
        starts.sort()
        ends.sort()
        # There is a gap wherever as many spans have ended as have started.
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > ends[:-1]
        is_last = np.roll(is_first, -1)
        x, top = np.divmod(starts[is_first], _COLUMN_PITCH)
        return Spans(x, top, ends[is_last] % _COLUMN_PITCH)

    def to_rle(self, size: Size) -> dict[str, Any]:
        """Return the compressed RLE in an image of this size."""
        edges = (self.x[:, None] * size[0] + np.column_stack([self.top, self.bottom])).ravel()
        (mask,) = rle.compress_edges(np.zeros_like(edges), edges, np.array([size]))
        return mask

    def area(self) -> int:
        return int((self.bottom - self.top).sum())

    def extent(self) -> NDArray[np.float64]:
        """Return the xyxy bounds, which are zeros for a blank mask."""
        if not len(self.x):
            return np.zeros(4)
        return np.array([self.x[0], self.top.min(), self.x[-1] + 1, self.bottom.max()], np.float64)

    def within(self, tile: Tile) -> "Spans":
        """Return the part that lies in a tile, where it is."""
        top = np.maximum(self.top, tile.top)
        bottom = np.minimum(self.bottom, tile.bottom)
        kept = (self.x >= tile.left) & (self.x < tile.right) & (top < bottom)
        return Spans(self.x[kept], top[kept], bottom[kept])

    def moved(self, right: int, down: int) -> "Spans":
        return Spans(self.x + right, self.top + down, self.bottom + down)

    def bitmap(self, side: int) -> NDArray[np.bool_]:
        """Draw a mask that is not blank on side x side cells, which cover its extent."""
        extent = self.extent()
        cell_centres = (np.arange(side)[:, None] + 0.5) / side
        columns, rows = (extent[:2] + cell_centres * (extent[2:] - extent[:2])).astype(np.int64).T
        edges = self.x[:, None] * _COLUMN_PITCH + np.column_stack([self.top, self.bottom])
        runs = np.diff(edges.ravel(), prepend=0)
        return rle.sample(runs, _COLUMN_PITCH, rows, columns)

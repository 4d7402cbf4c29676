"""All masks of a data set, packed in a few arrays.

Python objects would be copied into each loader worker as their reference counts change.
"""

import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data import rle

NONE, POLYGONS, RUNS = range(3)


class Segmentations:
    """Each mask is a list of parts: its polygons' x, y pairs, or one list of runs."""

    def __init__(self) -> None:
        self._kinds = array("b")
        self._first_part, self._first_value = array("q", [0]), array("q", [0])
        # Doubles, since pycocotools rounds 40.3 and its nearest float32 to different pixels.
        self._values = array("d")

    def add(self, segmentation: Any, size: tuple[int, int]) -> str | None:
        """Append a COCO `segmentation` of an image of this size, and return what it lost."""
        kind, parts, problem = NONE, [], None
        if isinstance(segmentation, dict):
            try:
                runs, own_size = rle.parse_runs(segmentation)
                if all(size) and own_size != size:
                    raise ValueError("has another size than its image")
                kind, parts = RUNS, [array("d", runs.tolist())]
            except ValueError as error:
                problem = f"the mask {error}, so only the box is used"
        elif isinstance(segmentation, list) and segmentation:
            polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
            parts = [part for polygon in polygons if (part := _polygon(polygon))]
            kind = POLYGONS if parts else NONE
            if len(parts) < sum(polygon != [] for polygon in polygons):
                problem = "a polygon has under three points or is not numbers, and is left out"
        for part in parts:
            self._values.extend(part)
            self._first_value.append(len(self._values))
        self._kinds.append(kind)
        self._first_part.append(len(self._first_value) - 1)
        return problem

    def present(self) -> NDArray[np.bool_]:
        return np.array(self._kinds) != NONE

    def to_coco(self, index: int, size: tuple[int, int]) -> Any:
        parts = self._parts(index)
        if self._kinds[index] == RUNS:
            return rle.compress(parts[0].astype(np.int64), size)
        return [part.tolist() for part in parts]

    def extent(self, index: int, height: int) -> NDArray[np.float64]:
        """Return a mask's xyxy bounds, which are empty if there is no mask."""
        parts = self._parts(index)
        if self._kinds[index] == POLYGONS:
            points = np.concatenate(parts).reshape(-1, 2)
            return np.concatenate([points.min(0), points.max(0)])
        return rle.extent(parts[0].astype(np.int64), height) if parts else np.zeros(4)

    def bitmap(
        self, index: int, size: tuple[int, int], cells: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Return a mask drawn on cells x cells, and the xyxy window that the drawing covers.

        The window is the mask's own extent, since an annotated box may cut into its mask.
        """
        window = self.extent(index, size[0])
        origin, span = window[:2], window[2:] - window[:2]
        if (span <= 0).any():
            return np.zeros((cells, cells), bool), np.zeros(4)
        parts = self._parts(index)
        if self._kinds[index] == RUNS:
            centres = (origin + (np.arange(cells)[:, None] + 0.5) / cells * span).astype(np.int64)
            return rle.sample(
                parts[0].astype(np.int64), size[0], centres[:, 1], centres[:, 0]
            ), window
        polygons = [
            ((part.reshape(-1, 2) - origin) / span * cells).ravel().tolist() for part in parts
        ]
        merged: Any = coco_mask.merge(coco_mask.frPyObjects(polygons, cells, cells))
        every = np.arange(cells)
        return rle.sample(rle.parse_runs(merged)[0], cells, every, every), window

    def _parts(self, index: int) -> list[NDArray[np.float64]]:
        parts = range(self._first_part[index], self._first_part[index + 1])
        return [
            np.array(self._values[self._first_value[i] : self._first_value[i + 1]]) for i in parts
        ]


def _polygon(points: Any) -> "array[float] | None":
    try:
        values = array("d", map(float, points))
    except (TypeError, ValueError, OverflowError):
        return None
    usable = len(values) >= 6 and len(values) % 2 == 0 and math.isfinite(sum(values))
    return values if usable and isinstance(points, list) else None

"""All masks of a data set, packed in a few arrays.

Python objects would be copied into each loader worker as their reference counts change.
"""

import copy
import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data import rle
from detbench.data.limits import FARTHEST_POINT

NONE, POLYGONS = 0, -1


class Segmentations:
    """Each mask is a list of parts: its polygons' x, y pairs, or one list of runs."""

    def __init__(self) -> None:
        # For each mask: NONE, POLYGONS or an RLE's height; its first part; and its last plus 1.
        self._rows: Any = array("q")
        self._first_value = array("q", [0])
        # Doubles, since pycocotools rounds 40.3 and its nearest float32 to different pixels.
        self._values = array("d")

    def add(self, segmentation: Any) -> str | None:
        """Append a COCO `segmentation`, and return what it lost."""
        kind, parts, problem = NONE, [], None
        if isinstance(segmentation, list) and [type(x) for x in segmentation[:2]] == [dict]:
            (segmentation,) = segmentation
        if isinstance(segmentation, dict) and segmentation:
            try:
                runs, own_size = rle.parse_runs(segmentation)
                kind, parts = own_size[0], [array("d", runs.tolist())]
            except ValueError as error:
                problem = f"a mask {error}; only the box is used"
        elif isinstance(segmentation, list) and segmentation:
            polygons = _polygons(segmentation)
            parts = [part for polygon in polygons if (part := _points(polygon))]
            kind = POLYGONS if parts else NONE
            if len(parts) < sum(polygon != [] for polygon in polygons):
                problem = "a polygon is not three or more points near the image; it is left out"
        elif segmentation and segmentation != "None":
            problem = "a mask is neither polygons nor an RLE; only the box is used"
        first = len(self._first_value) - 1
        for part in parts:
            self._values.extend(part)
            self._first_value.append(len(self._values))
        self._rows.extend((kind, first, first + len(parts)))
        return problem

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Segmentations":
        part = copy.copy(self)
        part._rows = np.reshape(self._rows, (-1, 3))[chosen].ravel()
        return part

    def drop_misfits(self, sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Forget the RLEs that are not of their image's size, where that is known; return which."""
        misfits = np.zeros(len(sizes), bool)
        for index in np.flatnonzero((np.array(self._rows[::3]) > 0) & sizes.all(1)).tolist():
            height, (runs,) = self._mask(index)
            if (height, runs.sum()) != (sizes[index, 0], sizes[index].prod()):
                self._rows[3 * index] = self._rows[3 * index + 2] = NONE
                misfits[index] = True
        return misfits

    def present(self) -> NDArray[np.bool_]:
        return np.array(self._rows[::3]) != NONE

    def to_coco(self, index: int, size: tuple[int, int]) -> Any:
        kind, parts = self._mask(index)
        return [x.tolist() for x in parts] if kind == POLYGONS else self.to_rle(index, size)

    def to_rle(self, index: int, size: tuple[int, int]) -> dict[str, Any] | None:
        kind, parts = self._mask(index)
        if kind == POLYGONS:
            return rle.rasterise([part.tolist() for part in parts], size)
        return rle.compress(parts[0], (kind, int(parts[0].sum()) // kind)) if parts else None

    def area(self, index: int, size: tuple[int, int]) -> float:
        """Count a mask's pixels. An image of unknown size is taken to hold them all."""
        right, bottom = self.extent(index)[2:].clip(min=0).astype(int).tolist()
        mask: Any = self.to_rle(index, size if all(size) else (bottom + 1, right + 1))
        return float(coco_mask.area(mask)) if mask else 0

    def extent(self, index: int) -> NDArray[np.float64]:
        """Return a mask's xyxy bounds, which are empty if there is no mask."""
        kind, parts = self._mask(index)
        if kind == POLYGONS:
            points = np.concatenate(parts).reshape(-1, 2)
            return np.concatenate([points.min(0), points.max(0)])
        return rle.extent(parts[0], kind) if parts else np.zeros(4)

    def bitmap(self, index: int, cells: int) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Return a mask drawn on cells x cells, and the xyxy window that the drawing covers.

        The window is the mask's own extent, since an annotated box may cut into its mask.
        """
        (kind, parts), window = self._mask(index), self.extent(index)
        origin, span, every = window[:2], window[2:] - window[:2], np.arange(cells)
        if (span < 1e-3).any():
            bitmap = np.zeros((cells, cells), bool)
        elif kind == POLYGONS:
            polygons = [((x.reshape(-1, 2) - origin) / span * cells).ravel() for x in parts]
            bitmap = rle.decode(rle.rasterise([x.tolist() for x in polygons], (cells, cells)))
        else:
            centres = (origin + (every[:, None] + 0.5) / cells * span).astype(np.int64)
            bitmap = rle.sample(parts[0], kind, centres[:, 1], centres[:, 0])
        return bitmap, window * bitmap.any()

    def _mask(self, index: int) -> tuple[int, list[NDArray[Any]]]:
        kind, first, end = map(int, self._rows[3 * index : 3 * index + 3])
        bounds = (self._first_value[i : i + 2] for i in range(first, end))
        dtype = np.float64 if kind == POLYGONS else np.int64
        return kind, [np.array(self._values[a:b]).astype(dtype) for a, b in bounds]


def _polygons(segmentation: list[Any]) -> list[Any]:
    """Some tools write a lone polygon without the list around it."""
    first = segmentation[0]
    lone = not isinstance(first, list) or (len(first) == 2 and _is_pairs(segmentation))
    return [segmentation] if lone else segmentation


def _is_pairs(points: list[Any]) -> bool:
    return all(isinstance(x, list) and len(x) == 2 for x in points)


def _points(polygon: Any) -> "array[float] | None":
    """Read [x, y, x, y, ...] or [[x, y], ...]."""
    if not isinstance(polygon, list):
        return None
    try:
        flat = (x for pair in polygon for x in pair) if _is_pairs(polygon) else polygon
        values = array("d", map(float, flat))
    except (TypeError, ValueError, OverflowError):
        return None
    if len(values) < 6 or len(values) % 2 or math.isnan(sum(values)):
        return None
    return values if min(values) > -FARTHEST_POINT and max(values) < FARTHEST_POINT else None

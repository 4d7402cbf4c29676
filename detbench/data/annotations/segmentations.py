"""All masks of a data set, packed in a few arrays.

Python objects would be copied into each loader worker as their reference counts change.
"""

import copy
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data import rle
from detbench.data.limits import MAX_COORDINATE

NONE, POLYGONS = 0, -1
_BAD_POLYGON = "a polygon is not three or more points near the image; it is left out"


class Segmentations:
    """Each mask is a list of parts: its polygons' x, y pairs, or one list of runs."""

    def __init__(self) -> None:
        # For each mask: NONE, POLYGONS or an RLE's height; its first part; and its last plus 1.
        self._rows: Any = array("q", [NONE, 0, 0])  # The first is for records without a mask.
        self._first_value: Any = array("q", [0])
        # Not float32, since pycocotools rounds 40.3 and its nearest float32 to different pixels.
        self._values: Any = array("d")
        self._unit, self._faults = 1, dict[int, str]()

    def pack(self, record: dict[str, Any]) -> dict[str, Any]:
        """Take over a record's `segmentation`, and leave its place here instead."""
        if "segmentation" in record:
            place, first = len(self._rows) // 3, len(self._first_value) - 1
            kind, problem = self._add(record["segmentation"])
            last = len(self._first_value) - 1
            self._rows.extend((kind if last > first else NONE, first, last))
            record["segmentation"] = place
            if problem:
                self._faults[place] = problem
        return record

    def _add(self, segmentation: Any) -> tuple[int, str | None]:
        if type(segmentation) is list and len(segmentation) == 1:
            if type(segmentation[0]) is list and self._add_polygon(segmentation[0]):
                return POLYGONS, None  # the usual case
            segmentation = segmentation[0] if type(segmentation[0]) is dict else segmentation
        if isinstance(segmentation, dict) and segmentation:
            try:
                runs, (height, _) = rle.parse_runs(segmentation)
            except ValueError as error:
                return NONE, f"a mask {error}; only the box is used"
            self._values.fromlist(runs.tolist())
            self._first_value.append(len(self._values))
            return height, None
        if isinstance(segmentation, list) and segmentation:
            added = [self._add_polygon(x) for x in _polygons(segmentation) if x != []]
            return POLYGONS, None if all(added) else _BAD_POLYGON
        strange = segmentation and segmentation != "None"
        return NONE, "a mask is neither polygons nor an RLE, and is left out" if strange else None

    def _add_polygon(self, points: Any) -> bool:
        """Read [x, y, x, y, ...] or [[x, y], ...]."""
        try:
            if type(points[0]) not in (float, int):
                points = np.array(points, np.float64).ravel().tolist()
            if len(points) < 6 or len(points) % 2:
                return False
            try:
                self._values.fromlist(points)
            except TypeError:  # Some are text.
                self._values.fromlist(list(map(float, points)))
        except (TypeError, ValueError, LookupError, OverflowError):
            return False
        self._first_value.append(len(self._values))
        return True

    def finish(self, places: list[int]) -> "tuple[Segmentations, list[tuple[int, str]]]":
        """Return the masks at these places, and what was lost of any, by index."""
        values, rows = np.frombuffer(self._values), np.reshape(self._rows, (-1, 3))
        self._rows, self._first_value = rows.ravel(), np.array(self._first_value)
        starts = self._first_value[:-1]
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        far = ~(np.maximum(high, -low) < MAX_COORDINATE)  # or NaN
        for place in np.unique(rows[:, 2].searchsorted(np.flatnonzero(far), "right")).tolist():
            if rows[place, 0] == POLYGONS:
                rows[place], self._faults[place] = NONE, _BAD_POLYGON
        # Most files have two decimals. Whole hundredths then say the same, in half the memory.
        hundredths, self._values = np.empty(len(values), np.int32), values
        for part in (slice(i, i + 2**20) for i in range(0, len(values), 2**20)):
            hundredths[part] = np.rint(np.nan_to_num(values[part]).clip(-2e7, 2e7) * 100)
            if not np.array_equal(hundredths[part] / 100, values[part]):
                break
        else:
            self._values, self._unit = hundredths, 100
        faults = [(i, self._faults[x]) for i, x in enumerate(places) if x in self._faults]
        return self[np.array(places, np.int64)], faults

    def __getitem__(self, chosen: NDArray[Any]) -> "Segmentations":
        part = copy.copy(self)
        part._rows = self._rows.reshape(-1, 3)[chosen].ravel()
        return part

    def drop_misfits(self, sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Forget the RLEs that are not of their image's size, where that is known; return which."""
        misfits = np.zeros(len(sizes), bool)
        for index in np.flatnonzero((self._rows[::3] > 0) & sizes.all(1)).tolist():
            height, (runs,) = self._mask(index)
            if (height, runs.sum()) != (sizes[index, 0], sizes[index].prod()):
                self._rows[3 * index] = self._rows[3 * index + 2] = NONE
                misfits[index] = True
        return misfits

    def present(self) -> NDArray[np.bool_]:
        return self._rows[::3] != NONE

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
        return kind, [(self._values[a:b] / self._unit).astype(dtype) for a, b in bounds]


def _polygons(segmentation: list[Any]) -> list[Any]:
    """Some tools write a lone polygon without the list around it."""
    pairs = all(isinstance(x, list) and len(x) == 2 for x in segmentation)
    return [segmentation] if pairs or not isinstance(segmentation[0], list) else segmentation
